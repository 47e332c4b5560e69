import os
import shutil
import subprocess
import zipfile

import pytest

from trainport import TrainportError
from trainport.client import bundles

NAMES = ["a.py", "b.txt", "x y", "é", "#h", "!n", "1", "[a]", "t ", "A", "]"]
FOLDERS = ["", "a", "a/b", "a/b/a", "b", "d.py"]
# The rules at the top, and those in a/.
RULES = [
    ("*\n!*/\n!*.py", ""),
    ("a/\n!a/a.py", "!b.txt"),
    ("a/*\n!a/b", ""),
    ("a/**\n!a/a.py\n!a/b/a.py", ""),
    ("*.txt\n*.py/", "!b.txt\n/a.py"),
    ("b\n!/b", "!b/"),
    ("*.txt\n!a", "!b"),
    ("/a.py\nb/a", "b/a"),
    ("**/b/**/a.py\n***/1", "**"),
    ("a/**/", ""),
    ("\ufeffa.py\r\nb.txt  \r\nt\\ \r\n A\n", ""),
    ("#h\n\\!n\n\\[a]", "\\#h"),
    ("[[:digit:]]\n[\\]]\n[a\nb.txt\\\n[z-a]\n/\n!", "[[:upper:]]"),
    ("?", "!??"),
    ("/a[!x]b", ""),
    ("b*", "[^a]*"),
    (".gitignore\nA\t", ""),
]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode())
    return folder


@pytest.fixture
def packed(tmp_path):
    def pack(folder):
        bundles.pack(folder, tmp_path / "bundle.zip")
        with zipfile.ZipFile(tmp_path / "bundle.zip") as archive:
            return {info.filename: info for info in archive.infolist()}

    return pack


@pytest.mark.skipif(not shutil.which("git"), reason="git is the reference")
@pytest.mark.parametrize(("top", "below"), RULES)
def test_a_bundle_holds_what_git_would_add(tmp_path, packed, top, below):
    def git(*arguments, cwd):
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.check_output(["git", *arguments], cwd=cwd, env=environment).decode()

    files = {f"./{folder}/{name}": "" for folder in FOLDERS for name in NAMES}
    root = write(tmp_path / "code", files | {".gitignore": top, "a/.gitignore": below})
    git("init", "-q", cwd=root)
    write(root, {".git/info/exclude": "x y"})
    listed = git("ls-files", "-z", "--others", "--exclude-standard", cwd=root)
    assert set(packed(root)) == set(listed.split("\0")[:-1])


def test_the_rules_above_a_folder_count_only_within_its_repository(tmp_path, packed):
    files = {".gitignore": "*.log\n/src/big", "src/a.py": "", "src/a.log": "", "src/big": ""}
    root = write(tmp_path / "code", files)
    assert set(packed(root / "src")) == {"a.py", "a.log", "big"}
    (root / ".git").mkdir()
    assert set(packed(root / "src")) == {"a.py"}


def test_no_rule_brings_back_git_caches_or_environments(tmp_path, packed):
    junk = [".git/config", "sub/.git", "__pycache__/a.pyc", "any/pyvenv.cfg", "c/conda-meta/a"]
    root = write(tmp_path / "code", dict.fromkeys([*junk, "env/a.py"], "") | {".gitignore": "!*"})
    (root / "config").symlink_to(".git/config")
    assert set(packed(root)) == {".gitignore", "env/a.py"}


def test_links_are_followed_only_within_the_folder(tmp_path, packed, caplog):
    write(tmp_path, {"secret": "s", "code/lib/a.py": "four"})
    root = tmp_path / "code"
    links = {"out": "../secret", "up": "..", "lib/top": "..", "self": "self", "gone": "absent"}
    for name, target in (links | {"alias": "lib", "b.py": "lib/a.py"}).items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    sizes = {name: info.file_size for name, info in packed(root).items()}
    assert sizes == {"alias/a.py": 4, "b.py": 4, "lib/a.py": 4}
    assert all(f"'{name}'" in caplog.text for name in [*links, "pipe"])


def test_only_names_contents_and_the_executable_bit_decide_the_bytes(tmp_path, packed):
    first = write(tmp_path / "first", {"run.sh": "1", "a.py": "2"})
    second = write(tmp_path / "second", {"a.py": "2", "run.sh": "1"})
    (first / "run.sh").chmod(0o700)
    (second / "run.sh").chmod(0o775)
    os.utime(second / "a.py", (0, 0))
    modes = {name: info.external_attr >> 16 & 0o777 for name, info in packed(first).items()}
    assert modes == {"a.py": 0o644, "run.sh": 0o755}
    bundles.pack(second, tmp_path / "second.zip")
    assert (tmp_path / "second.zip").read_bytes() == (tmp_path / "bundle.zip").read_bytes()


def test_too_much_is_refused_with_the_largest_named(tmp_path, packed, monkeypatch):
    root = write(tmp_path / "code", {f"many/{n}": "" for n in range(9)} | {"runs/1/last.pt": ""})
    os.truncate(root / "runs/1/last.pt", 2**40)
    with pytest.raises(TrainportError, match=r"256 MiB.*\n  runs/ .*runs/1/last\.pt"):
        packed(root)
    monkeypatch.setattr(bundles, "MAX_FILES", 5)
    with pytest.raises(TrainportError, match=r"5 files.*\n  many/ .* 6 files"):
        packed(root)


@pytest.mark.parametrize(
    ("files", "message"),
    [({}, "not a folder"), ({".gitignore": "*"}, "no file"), ({"caf\udce9": ""}, "not UTF-8")],
)
def test_a_folder_that_cannot_be_packed_is_refused(tmp_path, packed, files, message):
    with pytest.raises(TrainportError, match=message):
        packed(write(tmp_path / "code", files))


def test_the_parts_that_lack_code_share_one_bundle_which_is_sent_once(client, tmp_path):
    root = write(tmp_path / "code", {"a.py": str(tmp_path)})
    spec = {"model": {"class": "a.Net"}, "loss": "custom", "dataset": {"class": "D", "code": "x"}}
    first = client.with_bundle(spec, root)
    bundle = {"bundle": first["model"]["bundle"]}
    assert first == spec | {"model": spec["model"] | bundle, "loss": {"name": "custom"} | bundle}
    assert client.file(bundle["bundle"]).name == "code.zip"

    script = {"script": {"entrypoint": "a.py"}, "dataset": "mnist"}
    assert client.with_bundle(script, root) == script | {"script": script["script"] | bundle}
    write(root, {"b.py": ""})
    assert client.with_bundle(script, root)["script"]["bundle"] != bundle["bundle"]


def test_a_bundle_that_no_part_takes_is_not_sent(client, tmp_path):
    before = list(client.files())
    with pytest.raises(TrainportError, match="No part"):
        client.with_bundle({"model": "mlp", "script": {"code": ""}}, write(tmp_path, {"a": ""}))
    assert list(client.files()) == before
