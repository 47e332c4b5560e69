"""Workers and the service die, freeze and lose each other, and the job comes out the same."""

import shutil
import signal
import subprocess
import threading

import pytest

from tests.support.cluster import (
    TINY_JOB,
    Cluster,
    Program,
    is_alive,
    on,
    ranks_of,
    wait_until,
)
from tests.support.proxy import FlakyProxy

EPOCHS = 12
JOB = on("ddp", 2) | {
    "model": {"name": "mlp", "hidden": [16], "dropout": 0.2, "batch_norm": True},
    "dataset": {"name": "synthetic", "samples": 100, "classes": 3, "validation": 0.2},
    "batch_size": 16,
    "epochs": EPOCHS,
    "deterministic": True,
    "checkpoint_every_seconds": 0.1,
    "seed": 1,
}
SLOW_JOB = JOB | {"tags": ["spy:dawdle"]}
SMALL_SHARED_MEMORY = [
    *("unshare", "--mount", "--map-root-user", "sh", "-c"),
    'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"',
    "sh",
]


@pytest.fixture(scope="module")
def calm_weights(cluster):
    return cluster.artifact(cluster.run(JOB)["id"], "last.safetensors")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Two workers behind a proxy, with short leases. Each test leaves both of them online."""
    with (
        Cluster(tmp_path_factory.mktemp("lab"), lease_seconds=3) as lab,
        FlakyProxy(int(lab.service.settings["port"])) as lab.proxy,
    ):
        for name in ("a", "b"):
            lab.add_worker(name, url=lab.proxy.url, cpu_devices=2, wait=False)
        yield lab


@pytest.fixture
def running(lab):
    """A job that has a checkpoint, and the worker that runs it."""
    for worker in lab.workers:
        if worker.process.poll() is not None:
            worker.start()
    wait_until(lambda: statuses(lab) == ["online", "online"], "both workers")
    job_id = lab.submit(SLOW_JOB)
    wait_until(lambda: lab.job(job_id)["checkpoint"], "a checkpoint")
    name = lab.job(job_id)["placement"]["workers"][0]["name"]
    return job_id, next(worker for worker in lab.workers if worker.settings["name"] == name)


def statuses(lab):
    return [worker["status"] for worker in lab.call("GET", "/v1/workers").json()["data"]]


def assert_unharmed(lab, job_id, calm_weights, end_reasons):
    job = lab.wait(job_id)
    assert [attempt["end_reason"] for attempt in job["attempts"]] == [*end_reasons, "succeeded"]
    assert [epoch["epoch"] for epoch in lab.metrics(job_id)] == list(range(1, EPOCHS + 1))
    assert lab.artifact(job_id, "last.safetensors") == calm_weights
    assert lab.logs(job_id).count("from step 0\n") == 2
    return job


def epoch_events(lab, job_id):
    return [event["data"]["epoch"] for event in lab.events(job_id) if event["type"] == "epoch"]


def test_a_killed_worker_leaves_no_process_and_its_job_moves_on(lab, running, calm_weights):
    job_id, worker = running
    descendants = worker.descendants()
    assert len(descendants) == 4
    ranks_of(worker)[0].suspend()
    worker.kill()
    wait_until(lambda: not any(map(is_alive, descendants)), "every descendant's end", timeout=5)
    job = assert_unharmed(lab, job_id, calm_weights, ["worker_lost"])
    assert job["placement"]["workers"][0]["name"] != worker.settings["name"]


def test_a_terminated_worker_hands_its_job_back_with_every_step(lab, running, calm_weights):
    job_id, worker = running
    # As systemd and Slurm do it: to every process at once.
    for process in worker.descendants():
        process.terminate()
    assert worker.stop() == 0
    assert "offline" in statuses(lab)
    assert_unharmed(lab, job_id, calm_weights, ["worker_stopped"])
    assert epoch_events(lab, job_id) == list(range(1, EPOCHS + 1))


def test_a_thawed_worker_is_refused_and_kills_its_ranks(lab, running, calm_weights):
    job_id, worker = running
    ranks = ranks_of(worker)
    worker.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: lab.job(job_id)["attempt"] == 2, "the lease to lapse")
    last_event = lab.events(job_id)[-1]["id"]
    worker.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not any(map(is_alive, ranks)), "the stale ranks' end")
    assert_unharmed(lab, job_id, calm_weights, ["worker_lost"])
    assert {event["attempt"] for event in lab.events(job_id)[last_event:]} == {2}


def test_training_goes_on_while_the_service_is_dead(lab, running, calm_weights):
    job_id, worker = running
    ranks = ranks_of(worker)
    lab.service.kill()
    wait_until(lambda: not any(map(is_alive, ranks)), "training to end")
    lab.start_service()
    assert_unharmed(lab, job_id, calm_weights, [])
    assert epoch_events(lab, job_id) == list(range(1, EPOCHS + 1))


def test_lost_replies_and_cut_connections_lose_and_double_nothing(lab, running, calm_weights):
    job_id, _ = running
    for _ in range(4):
        lost = lab.proxy.replies_lost
        lab.proxy.lose_replies(2)
        wait_until(lambda: lab.proxy.replies_lost == lost + 2, "lost replies")  # noqa: B023
        lab.proxy.cut()
    assert_unharmed(lab, job_id, calm_weights, [])
    assert epoch_events(lab, job_id) == list(range(1, EPOCHS + 1))


def test_jobs_start_while_results_are_held_up_but_not_without_end(lab):
    wait_until(lambda: statuses(lab) == ["online", "online"], "both workers")
    is_open, held = threading.Event(), []

    def hold_artifacts(chunk):
        if b"/artifacts?" in chunk:
            held.append(chunk)
            is_open.wait(100)
        return chunk

    passing, lab.proxy.watch = lab.proxy.watch, hold_artifacts
    try:
        ids = [lab.submit(TINY_JOB | {"parallel": {"workers": ["a"]}}) for _ in range(5)]
        wait_until(lambda: len(held) >= 4, "the results of twice as many jobs as devices")
        assert [lab.job(job_id)["status"] for job_id in ids] == ["running"] * 4 + ["queued"]
    finally:
        lab.proxy.watch = passing
        is_open.set()
    assert [lab.wait(job_id)["status"] for job_id in ids] == ["succeeded"] * 5


def test_an_idle_worker_exits_and_a_small_dev_shm_is_enough(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*SMALL_SHARED_MEMORY, "true"]).returncode:
        pytest.skip("this account may not make a mount namespace")
    with Cluster(tmp_path) as cluster:
        images = {"model": "small_cnn", "dataset": "fashion_mnist", "epochs": 1}
        job_ids = [cluster.submit(job | on("ddp", 2)) for job in (images, TINY_JOB)]
        worker = cluster.add_worker(prefix=SMALL_SHARED_MEMORY, cpu_devices=4, exit_when_idle=0.5)
        assert worker.process.wait(120) == 0
        assert [cluster.job(job_id)["status"] for job_id in job_ids] == ["succeeded"] * 2
        assert statuses(cluster) == ["offline"]


@pytest.mark.parametrize(
    ("changes", "fix"),
    [({}, "Give another name"), ({"cpu_devices": 0}, "--cpu-devices"), ({"gpus": "0"}, "--gpus")],
)
def test_a_worker_that_cannot_start_says_why_in_one_line(cluster, tmp_path, changes, fix):
    second = Program("worker", tmp_path / "log", cluster.workers[0].settings | changes)
    assert second.process.wait(60) == 2
    (line,) = second.output().splitlines()
    assert fix in line
