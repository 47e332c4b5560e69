"""What a script writes in its project folder: kept as artifacts, and brought back whole."""

import io
import zipfile

import pytest

from tests.cli.commands import call
from tests.scripts.jobs import artifacts, bundle, losses, order, script, until_logged
from tests.support.cluster import wait_until, warnings_of

WRITE = """
    def write(name, text="x"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    FIRST = os.environ["TRAINPORT_ATTEMPT"] == "1"
    if not FIRST:
        print("found", {str(p): p.read_text() for p in sorted(Path().rglob("*.*"))
                        if p.is_file() and p.suffix != ".py"})
"""


def writing(code, **fields):
    return script(WRITE + code, **fields)


def found_on_resume(cluster, job_id):
    assert order(cluster, "resume", job_id)["status"] == "succeeded"
    return cluster.logs(job_id).splitlines()[-1].removeprefix("found ")


def test_what_a_project_makes_or_changes_is_kept_and_nothing_else(cluster, tmp_path):
    main = (
        "import lib, os, pathlib\n"
        "for name in ('model.pt', '../notes.txt', 'plots/é.png', '.cache/a', 'cache/b'):\n"
        "    os.makedirs(os.path.dirname(name) or '.', exist_ok=True)\n"
        "    pathlib.Path(name).write_text(name)"
    )
    files = {"top/a/main.py": main, "top/a/lib.py": "", "top/notes.txt": "old", "top/README": ""}
    fields = {"bundle": bundle(cluster, files), "workdir": "a", "entrypoint": "main.py"}
    job = cluster.run({"script": fields | {"env": {"PYTHONDONTWRITEBYTECODE": ""}}})
    names = ["a/model.pt", "a/plots/é.png", "notes.txt"]
    assert (artifacts(cluster, job["id"]), job["warnings"]) == (names, [])

    whole = cluster.call("GET", f"/v1/jobs/{job['id']}/artifacts.zip").content
    with zipfile.ZipFile(io.BytesIO(whole)) as archive:
        assert (archive.namelist(), archive.read("notes.txt")) == (names, b"../notes.txt")
    call("download", job["id"], "a/plots", "-o", tmp_path, "--url", cluster.url)
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["plots/é.png"]


@pytest.mark.parametrize("ending", ["failure", "cancel", "timeout"])
def test_it_is_kept_however_the_script_ends(cluster, ending):
    last = "sys.exit(3)" if ending == "failure" else "time.sleep(600)"
    spec = writing(f"    write('model.pt'); print('saved'); {last}")
    job_id = cluster.submit(spec | ({"timeout_seconds": 3} if ending == "timeout" else {}))
    if ending == "cancel":
        until_logged(cluster, job_id, "saved")
        cluster.call("POST", f"/v1/jobs/{job_id}/cancel")
    assert cluster.wait(job_id)["status"] == ("cancelled" if ending == "cancel" else "failed")
    assert artifacts(cluster, job_id) == ["model.pt"]


def test_keep_chooses_the_artifacts_and_only_a_negation_keeps_a_file_from_coming_back(cluster):
    code = """
    if FIRST:
        for name in ("out/best.pt", "cache/tokens.pt", "state.bin", "tmp/big.pt"):
            write(name)
        sys.exit(3)
    """
    job_id = cluster.wait(cluster.submit(writing(code, keep=["*.pt", "!./tmp/"])))["id"]
    assert artifacts(cluster, job_id) == ["cache/tokens.pt", "out/best.pt"]
    expected = dict.fromkeys(["cache/tokens.pt", "out/best.pt", "state.bin"], "x")
    assert found_on_resume(cluster, job_id) == str(expected)


def test_a_keep_that_matches_nothing_and_a_file_outside_the_project_are_named(cluster):
    job = cluster.run(writing("    write('a.pth'), write('../runs/b.pt')", keep=["*.pt"]))
    unmatched, outside = (warning["message"] for warning in job["warnings"])
    assert "'a.pth'. script.keep matches none" in unmatched
    assert "'../runs/b.pt'. Only the project is kept" in outside


def test_an_output_keeps_its_name_against_the_projects_files_of_any_attempt(cluster):
    code = """
    write("same.txt", "project"), write("a.d/b.txt")
    if FIRST:
        write(OUT / "same.txt", "output"), write(OUT / "a.d")
        sys.exit(3)
    """
    job_id = cluster.wait(cluster.submit(writing(code)))["id"]
    assert found_on_resume(cluster, job_id) == str({"a.d/b.txt": "x", "same.txt": "project"})
    names = ["a.d", "project/a.d/b.txt", "project/same.txt", "same.txt"]
    assert artifacts(cluster, job_id) == names
    assert [cluster.artifact(job_id, name) for name in names[2:]] == [b"project", b"output"]


def test_all_that_a_limit_drops_is_named_and_the_shallowest_stay(cluster):
    code = """
    write("model.pt"), write("many/0", "")
    for number in range(1, 10_010):
        os.link("many/0", f"many/{number}")
    """
    job = cluster.run(writing(code))
    (warning,) = job["warnings"]
    assert "and 6 more, all named in trainport-left-out.txt. At most 10,000" in warning["message"]
    dropped = cluster.artifact(job["id"], "trainport-left-out.txt").decode().splitlines()[1:]
    kept = {each["name"] for each in cluster._all(f"/v1/jobs/{job['id']}/artifacts", "name")}
    assert kept - {"trainport-left-out.txt", "model.pt"} == {
        f"many/{number}" for number in range(10_010)
    } - set(dropped)
    assert (len(dropped), "model.pt" in kept) == (11, True)
    cluster.call("DELETE", f"/v1/jobs/{job['id']}")


def test_a_pause_inside_a_save_brings_back_the_last_whole_one(cluster):
    code = """
    if FIRST:
        print("Epoch 0, Loss: 1")
        for name in ("weights.bin", "trainer_state.json"):
            write(f"out/checkpoint-1/{name}")
        write("last.pt", "whole")
        while not Path(sys.argv[1]).exists():
            time.sleep(0.05)
        import shutil
        shutil.rmtree("out/checkpoint-1")
        write("out/checkpoint-2/weights.bin")
        half, log = open("last.pt", "w"), open("train.log", "w")
        print("half", end="", file=half, flush=True), print("so far", end="", file=log, flush=True)
        print("saving")
        time.sleep(600)
    print("Epoch 1, Loss: 0.5")
    """
    go = cluster.folder / "go-on-saving"
    job_id = cluster.submit(writing(code, args=[str(go)]) | {"checkpoint_every_seconds": 0.1})
    wait_until(lambda: len(artifacts(cluster, job_id)) == 3, "a version of a running script")
    go.touch()
    until_logged(cluster, job_id, "saving")
    assert warnings_of(order(cluster, "pause", job_id)) == ["output_unfinished"]
    assert cluster.artifact(job_id, "unfinished/last.pt") == b"half"
    assert cluster.artifact(job_id, "last.pt") == b"whole"

    job = order(cluster, "resume", job_id)
    expected = {
        "last.pt": "whole",
        "out/checkpoint-1/trainer_state.json": "x",
        "out/checkpoint-1/weights.bin": "x",
        "train.log": "so far",
    }
    assert f"found {expected}\n" in cluster.logs(job_id)
    assert losses(job) == {1: 1, 2: 0.5}


def test_after_a_kill_a_file_that_may_have_been_open_does_not_come_back(cluster):
    code = """
    if FIRST:
        file = open("model.pt", "w")
        print("half", end="", file=file, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    write("model.pt")
    """
    job_id = cluster.wait(cluster.submit(writing(code)))["id"]
    assert artifacts(cluster, job_id) == ["unfinished/model.pt"]
    assert found_on_resume(cluster, job_id) == "{}"
    assert artifacts(cluster, job_id) == ["model.pt"]


def test_a_later_attempt_gets_the_files_times_and_what_it_removes_is_gone(cluster):
    code = """
    if FIRST:
        write("old.pt"), write("run.sh")
        os.chmod("run.sh", 0o700), os.utime("run.sh", (5, 5))
        sys.exit(3)
    os.rename("old.pt", "new.pt")
    print("found", os.path.getmtime("run.sh"), os.access("run.sh", os.X_OK))
    """
    job_id = cluster.wait(cluster.submit(writing(code)))["id"]
    assert found_on_resume(cluster, job_id) == "5.0 True"
    assert artifacts(cluster, job_id) == ["new.pt", "run.sh"]


def test_a_later_attempt_can_tell_its_newest_checkpoint_by_either_time(cluster):
    code = """
    if FIRST:
        for second, name in enumerate(("b", "d", "a", "c")):
            write(f"out/{name}/w.pt"), os.utime(f"out/{name}/w.pt", (second, second))
        sys.exit(3)
    for pattern in ("out/*", "out/*/w.pt"):
        for key in (os.path.getmtime, os.path.getctime):
            print("".join(p.parts[1] for p in sorted(Path().glob(pattern), key=key)), end=" ")
    """
    job_id = cluster.wait(cluster.submit(writing(code)))["id"]
    assert found_on_resume(cluster, job_id).split() == ["bdac"] * 4
