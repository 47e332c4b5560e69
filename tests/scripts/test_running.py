"""Scripts on a real worker."""

import json
import re

import psutil
import pytest

from tests.cli.commands import ROOT, run
from tests.scripts.jobs import (
    RESUMING,
    artifacts,
    bundle,
    losses,
    order,
    script,
    until_logged,
    zipped,
)
from tests.support.cluster import on
from trainport import Client


def failed(cluster, spec):
    job = cluster.wait(cluster.submit(spec))
    assert job["status"] == "failed"
    return job


@pytest.mark.parametrize(("name", "prefix"), [("data_parallel", ""), ("distributed", "Rank 0, ")])
def test_an_ordinary_scripts_printed_losses_arrive_as_epochs(cluster, name, prefix):
    spec = ROOT / "examples" / "scripts" / f"{name}.yaml"
    assert "trainport" not in spec.with_suffix(".py").read_text().lower()
    shown = run("submit", spec, "--watch", "--url", cluster.url).stdout
    job = cluster.job(re.search(r"(job_\w+) succeeded", shown)[1])
    printed = re.findall(prefix + r"Epoch \S+ Loss: (\S+)", cluster.logs(job["id"]))
    assert losses(job) == dict(enumerate(map(float, printed), 1))
    assert losses(job)[10] < losses(job)[1] / 5
    assert (job["spec"]["max_attempts"], job["spec"]["stall_seconds"]) == (1, None)


def test_each_rank_has_torchruns_variables_and_a_log_of_its_own(cluster):
    code = r"""
        print(os.environ["TORCHELASTIC_RUN_ID"], RANK, os.environ["WORLD_SIZE"], sys.argv[1:])
        os.write(2, b"10%\r100%\n\xff no newline")
    """
    job = cluster.run(script(code, args=["a b", "$HOME", 3]) | on("ddp", 2))
    for rank in (0, 1):
        log = cluster.call("GET", f"/v1/jobs/{job['id']}/logs", params={"rank": rank}).text
        assert log == f"{job['id']} {rank} 2 ['a b', '$HOME', '3']\n100%\n\ufffd no newline\n"


def test_losses_are_read_beyond_the_cap_of_the_log_and_in_bars_that_vanish(cluster):
    code = r"""
        print(("x" * 9999 + "\n") * 1200)
        print("\rEpoch 1: 100%|#| 9/9 [loss=0.5]\r      \rthe end")
    """
    job = cluster.run(script(code))
    log = cluster.logs(job["id"])
    assert len(log) <= 10 * 2**20
    assert log.endswith("\nthe end\n")
    assert losses(job) == {1: 0.5}


def test_a_socket_fits_in_the_temporary_folder_as_data_loaders_need(cluster):
    code = """
        from multiprocessing.connection import Listener
        with Listener() as server:
            print(len(server.address), Path(server.address).resolve().is_relative_to(OUT.parent))
    """
    length, is_in_scratch = cluster.logs(cluster.run(script(code))["id"]).split()
    assert (int(length) < 64, is_in_scratch) == (True, "True")


def test_reports_become_epochs(cluster):
    code = """
        import trainport
        for epoch in (1, 2):
            print(f"Epoch {epoch}, Loss: 99")
            trainport.report(epoch=epoch, epochs=2, loss=1 / epoch, samples=10)
            trainport.report(epoch=epoch, val_loss=epoch, bleu=float("nan"))
    """
    job = cluster.run(script(code))
    assert losses(job) == {1: 1, 2: 0.5}
    best = job["best"]
    assert (best["epoch"], best["samples"], best["metrics"]) == (1, 10, {"bleu": None})
    assert job["progress"]["epochs"] == 2


def test_the_error_is_the_first_ranks_own_traceback(cluster):
    code = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        if RANK == 1:
            raise ValueError("bad row")
        dist.barrier()
    """
    error = failed(cluster, script(code) | on("ddp", 2))["error"]
    assert (error["code"], error["rank"]) == ("user_code", 1)
    assert error["message"] == "Rank 1 exited with code 1. ValueError: bad row"
    assert error["traceback"].splitlines()[1] == '  File "script.py", line 9, in <module>'


def test_a_traceback_through_a_data_loader_begins_at_the_script(cluster):
    code = """
        from torch.utils.data import DataLoader
        list(DataLoader([1], num_workers=1, collate_fn=lambda _: {}["label"]))
    """
    error = failed(cluster, script(code))["error"]
    assert error["message"].endswith("KeyError: 'label'")
    assert error["traceback"].splitlines()[1].startswith('  File "script.py"')


CAUGHT_MEMORY_ERROR = """
    import traceback
    try:
        raise MemoryError
    except MemoryError:
        traceback.print_exc()
        sys.exit(1)
"""
CAUGHT = """
    import traceback
    try:
        {}[0]
    except KeyError:
        traceback.print_exc()
    sys.exit("no data")
"""


@pytest.mark.parametrize(
    ("code", "fields", "error_code", "words"),
    [
        ("def (", {}, "user_code", "SyntaxError"),
        ("print('no such flag'); sys.exit(2)", {}, "user_code", "2. Its last line: no such flag"),
        ("raise MemoryError", {}, "out_of_memory", "MemoryError"),
        (CAUGHT_MEMORY_ERROR, {}, "user_code", "code 1. MemoryError"),
        (CAUGHT, {}, "user_code", "KeyError: 0. Its last line: no data"),
        ("raise MemoryError('CUDA out of memory')", {}, "out_of_memory", "CUDA out of memory"),
        ("os.kill(os.getpid(), signal.SIGKILL)", {}, "crashed", "signal 9"),
        ("time.sleep(600)", {"stall_seconds": 1}, "stalled", "printed nothing for 1 s"),
        ("time.sleep(600)", {"timeout_seconds": 1}, "timeout", "timeout_seconds"),
    ],
)
def test_each_ending_is_named(cluster, code, fields, error_code, words):
    job = failed(cluster, script(code) | fields)
    assert (job["error"]["code"], job["attempt"]) == (error_code, 1)
    assert words in job["error"]["message"]


def test_outputs_are_kept_on_failure_and_links_are_not_followed(cluster, tmp_path):
    (tmp_path / "private").write_text("private")
    code = r"""
        (OUT / "plots").mkdir()
        for name in ('plots/é "1" 50%?#.txt', "model.onnx", "model.safetensors", "new\nline"):
            (OUT / name).write_text(name)
        (OUT / "folder").symlink_to(sys.argv[1])
        (OUT / "file").symlink_to(sys.argv[1] + "/private")
        os.mkfifo(OUT / "pipe")
        sys.exit(3)
    """
    job = failed(cluster, script(code, args=[str(tmp_path)]))
    names = artifacts(cluster, job["id"])
    assert names == ["model.onnx", "model.safetensors", 'plots/é "1" 50%?#.txt']
    assert [warning["code"] for warning in job["warnings"]] == ["output_skipped"] * 2
    with Client(cluster.url) as client:
        for name in names:
            assert client.download(job["id"], name, to=tmp_path).read_text() == name


def test_cancel_gives_a_grace_period_and_then_leaves_no_process(cluster):
    code = """
        def tidy_up(*_):
            time.sleep(0.2)
            (OUT / f"bye-{RANK}").touch()
        signal.signal(signal.SIGTERM, tidy_up if RANK == 0 else signal.SIG_DFL)
        os.system("setsid sleep 600 & echo pid $!")
        print("pid", os.getpid(), "ready", RANK)
        time.sleep(600)
    """
    job_id = cluster.submit(script(code, grace_seconds=2) | on("ddp", 2))
    for rank in (0, 1):
        until_logged(cluster, job_id, f"ready {rank}")
    assert order(cluster, "cancel", job_id)["status"] == "cancelled"
    assert artifacts(cluster, job_id) == ["bye-0"]
    pids = re.findall(r"pid (\d+)", cluster.logs(job_id))
    assert [psutil.pid_exists(int(pid)) for pid in pids] == [False] * 4


def test_the_checkpoint_folder_comes_back_after_a_pause_and_a_preemption(cluster):
    job_id = cluster.submit(script(RESUMING, args=[6]) | on("dp", 3))
    until_logged(cluster, job_id, "saved 2")
    paused = order(cluster, "pause", job_id)
    assert (paused["status"], paused["checkpoint"]["epoch"]) == ("paused", 2)
    cluster.call("POST", f"/v1/jobs/{job_id}/resume")
    until_logged(cluster, job_id, "saved 4")
    cluster.run(script("pass") | {"priority": 10})
    job = cluster.wait(job_id)
    assert [each["end_reason"] for each in job["attempts"]] == ["paused", "preempted", "succeeded"]
    assert losses(job) == {epoch: 1 / epoch for epoch in range(1, 7)}
    assert (job["checkpoint"]["step"], job["warnings"]) == (3, [])


@pytest.mark.parametrize(("seconds", "found"), [(1, "first second"), (600, "nothing")])
def test_half_a_file_is_never_stored(cluster, seconds, found):
    code = """
        state = KEPT / "state"
        if os.environ["TRAINPORT_ATTEMPT"] == "2":
            sys.exit(print("found", state.read_text() if state.exists() else "nothing"))
        with state.open("w") as file:
            print("first", end=" ", file=file, flush=True)
            print("writing")
            time.sleep(float(sys.argv[1]))
            file.write("second")
        time.sleep(600)
    """
    spec = script(code, args=[seconds], grace_seconds=20 if seconds == 1 else 0.5)
    job_id = cluster.submit(spec | {"checkpoint_every_seconds": 0.1})
    until_logged(cluster, job_id, "writing")
    order(cluster, "pause", job_id)
    assert order(cluster, "resume", job_id)["status"] == "succeeded"
    assert f"found {found}\n" in cluster.logs(job_id)


def test_an_emptied_checkpoint_folder_leaves_the_last_version(cluster):
    code = """
        attempt, state = os.environ["TRAINPORT_ATTEMPT"], KEPT / "state"
        if attempt == "1":
            state.write_text("kept")
        elif attempt == "2":
            state.unlink()
        else:
            sys.exit(print(state.read_text()))
        sys.exit(3)
    """
    job_id = failed(cluster, script(code))["id"]
    assert [order(cluster, "resume", job_id)["status"] for _ in range(2)] == ["failed", "succeeded"]
    assert cluster.logs(job_id).endswith("kept\n")


def test_env_reaches_the_script_and_is_never_shown(cluster):
    code = """
        print(dict(os.environ), len(os.environ["MY_TOKEN"]))
        raise ValueError(os.environ["MY_TOKEN"])
    """
    spec = script(code, env={"MY_TOKEN": "hunter-two"})
    job = failed(cluster, spec)
    dry_run = cluster.call("POST", "/v1/jobs?dry_run=true", json=spec).text
    log, listing = cluster.logs(job["id"]), cluster.call("GET", "/v1/jobs").text
    programs = [cluster.service.output(), *(worker.output() for worker in cluster.workers)]
    shown = json.dumps([job, cluster.events(job["id"]), log, dry_run, listing, programs])
    assert "hunter-two" not in shown
    assert "the-operators-token" not in shown
    assert "'MY_TOKEN': '[hidden]'" in log
    assert "} 10\n" in log
    assert "} 10\n" in cluster.logs(failed(cluster, job["spec"])["id"])


def test_a_bundle_runs_a_file_or_a_module(cluster):
    files = {"top/src/pkg/run.py": "import lib; print(lib.X, open('a').read())", "top/a": "2"}
    project = bundle(cluster, files | {"top/lib.py": "X = 1"})
    for entry in ("src/pkg/run.py", "pkg.run"):
        job = cluster.run({"script": {"bundle": project, "entrypoint": entry}})
        assert cluster.logs(job["id"]) == "1 2\n"
    job = failed(cluster, {"script": {"bundle": project, "entrypoint": "libs.py"}})
    assert "Did you mean 'lib.py'" in job["error"]["message"]


def test_a_pythonpath_in_env_adds_to_the_projects_own(cluster):
    files = {"tools/run.py": "import lib, more; print('both')", "lib.py": "", "vendor/more.py": ""}
    fields = {"entrypoint": "tools/run.py", "env": {"PYTHONPATH": "vendor"}}
    job = cluster.run({"script": {"bundle": bundle(cluster, files)} | fields})
    assert cluster.logs(job["id"]) == "both\n"


def test_a_dataset_is_given_as_files(cluster):
    rows = "a,b\n" + "".join(f"{n},{2 * n}\n" for n in range(20))
    table = cluster.call("POST", "/v1/datasets", files={"file": ("t.csv", rows)}).json()["id"]
    job = cluster.run(script("print((DATA / 'data.csv').read_text())") | {"dataset": table})
    assert cluster.logs(job["id"]).replace('"', "") == rows + "\n"
    job = cluster.run(script("print(os.listdir(DATA))") | {"dataset": "fashion_mnist"})
    assert "FashionMNIST" in cluster.logs(job["id"])


def test_requirements_are_installed_once_on_top_of_the_workers_packages(cluster):
    info = "tiny-1.0.dist-info"
    wheel = {
        "tiny.py": "ANSWER = 42",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\nRequires-Dist: numpy",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        f"{info}/RECORD": "",
    }
    files = {
        "wheels/tiny-1.0-py3-none-any.whl": zipped(wheel),
        "run.py": "import shutil, tiny, trainport; print(shutil.which('torchrun') and tiny.ANSWER)",
    }
    plain = {"bundle": bundle(cluster, files), "entrypoint": "run.py"}

    def needing(name):
        return {"script": plain | {"requirements": ["--no-index", "--find-links wheels", name]}}

    first, second = (cluster.logs(cluster.run(needing("tiny"))["id"]) for _ in range(2))
    assert "Successfully installed tiny-1.0\n" in first
    assert second == "The requirements are installed already.\n42\n"
    assert "No module named 'tiny'" in failed(cluster, {"script": plain})["error"]["message"]
    error = failed(cluster, needing("tiny==2"))["error"]
    assert error["code"] == "requirements"
    assert "No matching distribution found for tiny==2" in error["message"]


def test_what_needs_a_known_model_is_refused(cluster):
    code = "for name in ('model.safetensors', 'model.json'): (OUT / name).write_text('x')"
    job_id = cluster.run(script(code))["id"]
    replies = [
        cluster.http.post(f"/v1/jobs/{job_id}/predict", json={"inputs": [[1]]}),
        cluster.http.get(f"/v1/jobs/{job_id}/artifacts/model.onnx"),
        cluster.http.post("/v1/jobs", json={"dataset": "synthetic", "init_from": job_id}),
    ]
    assert [reply.status_code for reply in replies] == [409, 409, 422]
    assert all("runs a script" in reply.json()["detail"] for reply in replies)
    more = cluster.http.post(f"/v1/jobs/{job_id}/resume", json={"epochs": 5})
    assert "A script decides" in more.json()["detail"]
    sweep = {"job": script("pass"), "parameters": {"priority": [1, 2]}}
    (error,) = cluster.http.post("/v1/sweeps", json=sweep).json()["errors"]
    assert "each script by itself" in error["message"]


FILE = "file_" + "0" * 20


@pytest.mark.parametrize(
    ("spec", "field", "words"),
    [
        (script("") | {"epochs": 3}, "epochs", "script.args"),
        (script("") | {"model": "mlp"}, "model", "its own model"),
        (script("") | {"dataset": "synthetic"}, "dataset.name", "remove `dataset`"),
        (script("") | {"dataset": {"name": "mnist", "limit": 5}}, "dataset.limit", "whole"),
        (script("") | {"priority": 10**6}, "priority", "1000"),
        ({"script": "print(1)"}, "script", '{"code"'),
        ({"script": {}}, "script.code", "either"),
        ({"scrpt": {}, "dataset": "mnist"}, "scrpt", "'script'"),
        ({"script": {"bundle": FILE, "entrypoint": "../a.py"}}, "script.entrypoint", "inside"),
        ({"script": {"bundle": FILE}}, "script.entrypoint", "train.py"),
        ({"script": {"bundle": FILE, "entrypoint": "a.py"}}, "script.bundle", "no file"),
        (script("", args="--epochs 3"), "script.args", "list of words"),
        (script("", args=["\0"]), "script.args.0", "NUL"),
        (script("", env={"FAST": False}), "script.env.FAST", "in quotes"),
        (script("", env={"RANK": "1"}), "script.env.RANK", "sets this itself"),
        (script("", requirements=["-e ."]), "script.requirements", "Leave out"),
        (script("", metric_patterns={"a": "x"}), "script.metric_patterns.a", "0 groups"),
        (script("", metric_patterns={"a": "(" * 500}), "script.metric_patterns.a", "not a regular"),
    ],
)
def test_a_spec_that_makes_no_sense_is_refused_with_the_mend(cluster, spec, field, words):
    reply = cluster.http.post("/v1/jobs", json=spec)
    assert reply.status_code == 422
    (error,) = reply.json()["errors"]
    assert error["field"] == field
    assert words in error["message"]
