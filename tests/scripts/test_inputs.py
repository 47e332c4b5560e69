"""A script's inputs, through the API and the command line."""

import io
import json
import os
import shutil
import tarfile
from unittest.mock import Mock

import pytest

from tests.cli.commands import call
from tests.scripts.jobs import artifacts, bundle, order, script, zipped
from tests.support.cluster import Cluster
from trainport.protocol import ProjectFile
from trainport.script_spec import ScriptSpec
from trainport_worker.programs.scripts.inputs import Layout

SHOW = """
    given = {str(p): p.read_bytes() for p in sorted(Path().rglob("*"))
             if p.is_file() and p.suffix not in (".py", ".parquet")}
    print(given)
"""
TABLE = "a,b\n" + "".join(f"{n},{2 * n}\n" for n in range(20))
NOWHERE = {"parallel": {"workers": ["absent"]}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    root = folder / "root"
    (root / "sets" / "words").mkdir(parents=True)
    (root / "sets" / "words" / "a.txt").write_text("shared")
    (folder / "private").write_text("private")
    (root / "sets" / "words" / "out").symlink_to(folder / "private")
    with Cluster(folder, allow_code=True, data_root=root) as cluster:
        cluster.add_worker(allow_code=True, data_root=root)
        cluster.saver = cluster.run(
            script("os.mkdir('out'); [Path(n).write_text(n) for n in ('out/m.pt', 'outer')]")
        )["id"]
        yield cluster


def upload(site, name, content):
    return site.call("POST", "/v1/files", files={"file": (name, content)}).json()["id"]


def tarred(name, content):
    buffer, member = io.BytesIO(), tarfile.TarInfo(name)
    member.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_each_kind_of_source_arrives_as_the_jobs_own_copy(site):
    packed, weights = tarred("top/a.txt", b"packed"), zipped({"data.pkl": ""})
    archive = upload(site, "a.tar.gz", packed)
    table = site.call("POST", "/v1/datasets", files={"file": ("t.csv", TABLE)}).json()["id"]
    inputs = {
        "./data/": archive,
        "data/whole.tar.gz": archive,
        "weights/": upload(site, "w.pt", weights),
        "rows.csv": table,
        "all": site.saver,
        "some": f"{site.saver}/out",
        "one.pt": f"{site.saver}/out/m.pt",
        "words": "sets/words",
        "word": "sets/words/a.txt",
    }
    expected = {
        "all/out/m.pt": b"out/m.pt",
        "all/outer": b"outer",
        "data/top/a.txt": b"packed",
        "data/whole.tar.gz": packed,
        "one.pt": b"out/m.pt",
        "rows.csv": TABLE.replace("a,b", '"a","b"').encode(),
        "some/m.pt": b"out/m.pt",
        "weights/w.pt": weights,
        "word": b"shared",
        "words/a.txt": b"shared",
    }
    spoil = "    for name in [*given, DATA / 'data.parquet']: Path(name).write_text('spoilt')"
    spoiling = site.run(script(SHOW + spoil, inputs=inputs) | {"dataset": table})["id"]
    reading = site.run(script(SHOW, inputs=inputs))["id"]
    for job_id in (spoiling, reading):
        note, shown = site.logs(job_id).splitlines()
        assert shown == str(expected)
        assert "'out', a link that leads out of the data root" in note
    assert (artifacts(site, spoiling), artifacts(site, reading)) == (sorted(expected), [])


def test_an_upload_in_use_cannot_be_deleted_and_a_jobs_artifacts_outlive_it(site):
    file = upload(site, "a.txt", b"text")
    source = site.run(script("Path('m.pt').write_text('kept')"))["id"]
    job_id = site.submit(script(SHOW, inputs={"a": file, ".": source}) | NOWHERE)
    assert site.http.delete(f"/v1/files/{file}").json()["code"] == "in_use"
    site.call("DELETE", f"/v1/jobs/{source}")
    waiting = site.http.post("/v1/jobs", json=script("", inputs={"a": job_id}))
    assert "is queued. Wait for its end" in waiting.json()["detail"]

    order(site, "pause", job_id)
    site.call("POST", f"/v1/jobs/{job_id}/resume", json={"parallel": {"workers": ["worker"]}})
    assert site.wait(job_id)["status"] == "succeeded"
    assert site.logs(job_id) == "{'a': b'text', 'm.pt': b'kept'}\n"

    ended = order(site, "cancel", site.submit(script("", inputs={"a": file}) | NOWHERE))["id"]
    site.call("DELETE", f"/v1/files/{file}")
    assert site.http.post(f"/v1/jobs/{ended}/resume").json()["code"] == "input_deleted"


@pytest.mark.parametrize("written", ["m.pt", "data/index"])
def test_a_read_only_input_is_linked_unless_an_attempt_wrote_in_it(tmp_path, monkeypatch, written):
    for name in ("root/sets/a.txt", f"contents/{'0' * 64}", "project/script.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("text")
    monkeypatch.setattr(os, "statvfs", lambda _: Mock(f_flag=os.ST_RDONLY))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=2**30))
    request = Mock(scratch_dir=tmp_path)
    request.spec.script = ScriptSpec(inputs={"data": "sets"})
    request.files.script = Mock(
        project=[ProjectFile(name=written, sha256="0" * 64, size_bytes=4)],
        inherited=[],
        contents=tmp_path / "contents",
        data_root=tmp_path / "root",
    )
    layout = Layout(request, project := tmp_path / "project", print)
    layout.add_inputs()
    layout.restore()
    assert (project / "data/a.txt").read_text() == (project / written).read_text() == "text"
    assert (project / "data").is_symlink() == (written == "m.pt")


def test_mistakes_are_refused_at_submit(site):
    project = {"bundle": bundle(site, {"top/mnist/main.py": ""}), "entrypoint": "main.py"}
    cut = upload(site, "cut.zip", zipped({"a": "b"})[:-10])
    cases = [
        ({"workdir": "../a"}, "workdir", "cannot leave"),
        ({"workdir": "minst"}, "workdir", "no folder 'minst'"),
        ({"workdir": "mnist", "inputs": {"../data": cut}}, "inputs.../data", "Write 'data'"),
        ({"inputs": {"../data": cut}}, "inputs.../data", "bundle the folder above"),
        ({"inputs": {"/etc": cut}}, "inputs./etc", "cannot leave"),
        ({"inputs": {"a": "sets", "./a/": "sets"}}, "inputs../a/", "has this path already"),
        ({"inputs": {"a": cut}}, "inputs.a", "not a whole zip"),
        ({"inputs": {"a": "./mine"}}, "inputs.a", "`trainport run`"),
        ({"inputs": {"a": "sets/../../private"}}, "inputs.a", "starts at the data root"),
        ({"inputs": {"a": "sets/words/out"}}, "inputs.a", "leads outside"),
        ({"inputs": {"a": "corpus"}}, "inputs.a", "begins with `./`"),
        ({"inputs": {"a": "ds_" + "0" * 20}}, "inputs.a", "no dataset"),
        ({"inputs": {"a": "job_" + "0" * 20}}, "inputs.a", "no job"),
        ({"inputs": {"a": f"{site.saver}/OUT"}}, "inputs.a", "no artifact 'OUT'"),
        ({"keep": ["*.pt", "../a"]}, "keep.1", "cannot leave"),
        ({"keep": ["!"]}, "keep.0", "`.gitignore`"),
    ]
    for fields, field, words in cases:
        (error,) = site.http.post("/v1/jobs", json={"script": project | fields}).json()["errors"]
        assert (error["field"], words in error["message"]) == (f"script.{field}", True), error


def test_one_command_runs_a_repository_and_sends_its_data_once(site, tmp_path):
    files = {
        "lm/main.py": "import sys; open('m.pt', 'w').write(open('../data/.a').read()+sys.argv[2])",
        "lm/generate.py": "import os; print(open('m.pt').read(), os.environ['MINE'])",
        "data/.a": "corpus",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(*words, expect=0):
        env = {"TRAINPORT_URL": site.url, "MINE": "here"}
        flags = ["--workdir", "lm", "--watch", "--json"]
        return call("run", *flags, *words, cwd=tmp_path, env=env, expect=expect)

    first = json.loads(run("--input", "data", "main.py", "--watch", "!").stdout)
    source = f".={first['id']}"
    second = json.loads(run("-i", source, "-i", "data=./data", "-e", "MINE", "generate.py").stdout)
    assert site.logs(second["id"]) == "corpus! here\n"
    one, other = first["spec"]["script"], second["spec"]["script"]
    assert (one["bundle"], one["inputs"]["data"]) == (other["bundle"], other["inputs"]["data"])

    moved = json.loads(run("--dry-run", "-i", "corpus=./data", "-i", "old=./lm", "main.py").stdout)
    assert moved["spec"]["script"]["bundle"] == one["bundle"]

    (tmp_path / "job.yaml").write_text("script: {code: pass, inputs: {d: ./data}}")
    dry = call("submit", tmp_path / "job.yaml", "--dry-run", "--json", "--url", site.url).stdout
    assert json.loads(dry)["spec"]["script"]["inputs"] == {"d": one["inputs"]["data"]}
    assert "no file or folder" in run("-i", "data=./dta", "main.py", expect=2).stderr
    assert "--input data: 'dta'" in run("-i", "data=dta", "main.py", expect=2).stderr
    assert "There is no mian.py" in run("mian.py", expect=2).stderr
