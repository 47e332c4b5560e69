"""The mirror, between a real service and a real MLflow server."""

import json
import re
import sys

import pytest

from tests.cli.commands import call
from tests.service.conftest import Service
from tests.support.cluster import TINY_JOB, titles_and_environments, wait_until
from tests.support.fake_worker import epoch, point, progressed, started
from tests.support.mlflow_server import Mlflow
from tests.support.proxy import FlakyProxy
from trainport.settings import ServiceSettings
from trainport_service.errors import CannotStart
from trainport_service.mirror.backlog import Mirror

TOKEN = "the-operators-mlflow-token"


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with Mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(mlflow):
    with FlakyProxy(mlflow.port) as running:
        yield running


@pytest.fixture(scope="module")
def shared(tmp_path_factory, mlflow, proxy):
    settings = {"lease_seconds": 600, "allow_code": True, "mlflow_url": proxy.url}
    settings["allow_webhooks_to"] = "127.0.0.1"
    folder = tmp_path_factory.mktemp("mirror")
    with Service(folder, env={"MLFLOW_TRACKING_TOKEN": TOKEN}, **settings) as running:
        mlflow.wait()
        yield running


def gauge(service, name):
    text = service.call("GET", "/metrics").text
    return float(re.search(rf"^trainport_mlflow_{name} (\S+)", text, re.MULTILINE)[1])


@pytest.fixture
def run_of(service, mlflow):
    """A job's one run, once the mirror has caught up."""

    def find(job_id):
        wait_until(lambda: gauge(service, "waiting_jobs") == 0, "the mirror to catch up")
        (run,) = mlflow.runs(job_id)
        return run

    return find


def train(worker, assignment, steps):
    worker.report(assignment, *(point(s, 1 / s) for s in steps), progressed(1, steps[-1]))


def test_after_an_outage_lost_replies_and_a_restart_it_holds_every_point_once(
    service, mlflow, proxy, run_of
):
    def lose_the_first_reply_to_each_write(chunk):
        for write in [each for each in writes if each in chunk]:
            writes.remove(write)
            proxy.lose_replies(1)
        return chunk

    writes, proxy.watch = (
        [b"runs/create", b'"metrics": [{"key"'],
        lose_the_first_reply_to_each_write,
    )
    worker, job_id = service.fake(), service.submit(TINY_JOB | {"name": "mine", "tags": ["a/b"]})
    assignment = worker.take()
    train(worker, assignment, range(1, 11))
    first = run_of(job_id)
    assert (first["status"], first["metrics"]["loss"], proxy.replies_lost) == ("RUNNING", 0.1, 2)

    mlflow.kill()
    train(worker, assignment, range(11, 400))
    wait_until(lambda: gauge(service, "up") == 0, "the outage to show")
    assert gauge(service, "lag_seconds") > 0
    assert "jobs are not reaching MLflow" in service.service.output()
    mlflow.start()
    (mirror,) = service.service.descendants()
    assert TOKEN.encode() not in titles_and_environments(service.service.process.pid)
    service.service.kill()
    service.start_service()
    assert not mirror.is_running() or mirror.status() == "zombie"
    train(worker, assignment, range(400, 411))
    worker.report(assignment, epoch(1, 0.5, 0.25, val_f1=None))
    worker.exit(assignment)
    assert service.job(job_id)["status"] == "succeeded"
    mlflow.wait()

    run = run_of(job_id)
    assert (run["run_id"], run["run_name"], run["status"]) == (first["run_id"], "mine", "FINISHED")
    assert mlflow.history(run, "loss") == [(step, 1 / step) for step in range(1, 411)]
    assert mlflow.history(run, "epoch/val_loss") == [(1, 0.25)]
    assert mlflow.history(run, "epoch/val_f1") == [(1, "NaN")]
    assert (run["params"]["optimizer.lr"], run["params"]["model.name"]) == ("0.01", "linear")
    assert (run["tags"]["tag.a/b"], run["user_id"], gauge(service, "up")) == ("true", "local", 1)

    service.order("resume", job_id, epochs=5)
    worker.exit(worker.take(), "failed", "diverged")
    run = run_of(job_id)
    assert (run["run_id"], run["status"]) == (first["run_id"], "FAILED")
    assert (run["params"]["epochs"], run["tags"]["trainport.changed.epochs"]) == ("3", "5")
    assert run["tags"]["trainport.error_code"] == "diverged"


def test_void_points_go_with_their_run_and_a_deleted_job_leaves_its_run(service, mlflow, run_of):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    first = worker.take()
    train(worker, first, range(1, 5))
    mlflow.post("runs/set-tag", run_id=run_of(job_id)["run_id"], key="note", value="mine")
    worker.exit(first, "crashed")
    second = worker.take()
    worker.report(second, started(0, step=2), point(3, 7), progressed(1, 3))
    run = run_of(job_id)
    assert mlflow.history(run, "loss") == [(1, 1), (2, 0.5), (3, 7)]
    assert run["tags"]["note"] == "mine"

    service.order("cancel", job_id)
    worker.exit(second, "stopped")
    service.call("DELETE", f"/v1/jobs/{job_id}")
    run = run_of(job_id)
    assert (run["status"], run["tags"]["trainport.deleted"]) == ("KILLED", "true")


@pytest.mark.parametrize("repeated", [1 / 4, 7])
def test_a_paused_script_keeps_its_run_if_it_repeats_its_points(service, mlflow, run_of, repeated):
    worker, job_id = service.fake(allows_code=True), service.submit({"script": {"code": "pass"}})
    first = worker.take()
    train(worker, first, range(1, 5))
    worker.report(first, epoch(1, 1 / 4))
    service.order("pause", job_id)
    worker.exit(first, "stopped")
    run_id = run_of(job_id)["run_id"]
    service.order("resume", job_id)
    second = worker.take()
    worker.report(second, point(3, 1 / 3) | {"voids_after": 3}, progressed(1, 3))
    assert run_of(job_id)["run_id"] == run_id

    worker.report(second, point(4, repeated), epoch(1, 0.2), point(5, 0.1, epoch=2))
    worker.report(second, epoch(2, 0.1))
    run = run_of(job_id)
    assert mlflow.history(run, "loss") == [(1, 1), (2, 0.5), (3, 1 / 3), (4, repeated), (5, 0.1)]
    assert mlflow.history(run, "epoch/loss") == [(1, 0.2)]
    worker.exit(second)
    run = run_of(job_id)
    assert mlflow.history(run, "epoch/loss") == [(1, 0.2), (2, 0.1)]
    assert (run["run_id"] == run_id) == (repeated == 1 / 4)


def test_a_script_brings_no_secret_and_nothing_that_mlflow_would_refuse(service, mlflow, run_of):
    script = {
        "code": "print('s3cret-in-code')",
        "env": {"KEY": "s3cret-in-env"},
        "args": ["--key", "s3cret-in-env", "é" * 20_000],
        "requirements": ["git+https://me:s3cret@example.com/x", "https://example.com/y?t=s3cret"],
    }
    spec = {"script": script, "tags": ["../ä:?"], "webhook": f"{service.url}/s3cret"}
    worker, job_id = service.fake(allows_code=True), service.submit(spec)
    assignment = worker.take()
    names = {"top@1": 1, "top#1": 2, "../x": 3, "epoch/loss": 4}
    worker.report(assignment, point(0, None, **names), progressed(0, 0))
    run = run_of(job_id)
    assert "s3cret" not in json.dumps(run)
    assert run["params"]["script.args"].startswith("--key [hidden] 'éé")
    assert sorted(run["metrics"].values()) == [0.01, 0.5, 1, 2, 3, 4]
    service.order("pause", job_id)
    worker.exit(assignment, "stopped")
    assert run_of(job_id)["tags"]["trainport.status"] == "paused"


def test_what_is_deleted_in_mlflow_stays_deleted(service, mlflow, run_of):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment = worker.take()
    run = run_of(job_id)
    mlflow.post("runs/delete", run_id=run["run_id"])
    train(worker, assignment, [1])
    wait_until(lambda: gauge(service, "waiting_jobs") == 0, "the mirror to notice")
    assert [each["lifecycle_stage"] for each in mlflow.runs(job_id, "ALL")] == ["deleted"]

    mlflow.post("experiments/delete", experiment_id=run["experiment_id"])
    later = service.submit(TINY_JOB)
    service.service.wait_for_output("was deleted in MLflow. Restore it")
    mlflow.post("experiments/restore", experiment_id=run["experiment_id"])
    assert run_of(later)["status"] == "RUNNING"


def test_a_login_in_the_url_is_refused_unquoted():
    refusal = call("serve", "--mlflow-url", "http://me:s3cret@127.0.0.1:1", expect=2).stderr
    assert "MLFLOW_TRACKING_PASSWORD" in refusal
    assert "s3cret" not in refusal


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(CannotStart, match="pip install 'mlflow-skinny>="):
        Mirror(ServiceSettings(mlflow_url="http://127.0.0.1:1"))
