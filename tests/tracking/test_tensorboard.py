"""`trainport tensorboard`, as TensorBoard's own readers see it."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from tests.cli.commands import call
from tests.service.conftest import Service
from tests.support.cluster import TINY_JOB, wait_until
from tests.support.fake_worker import epoch, point, progressed, started
from trainport import Client


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("tensorboard"), lease_seconds=600) as running:
        yield running


def scalars(folder, tag):
    """With no purging, which would hide a point that is there twice."""
    reader = event_accumulator.EventAccumulator(str(folder), {"scalars": 0}, [], False).Reload()
    return [(event.step, event.value) for event in reader.Scalars(tag)]


def test_running_it_again_adds_only_what_is_new(service, tmp_path):
    worker, job_id = service.fake(), service.submit(TINY_JOB | {"name": "../my run"})
    assignment = worker.take()
    folder = tmp_path / f"{job_id}-my-run"

    def write():
        shown = call("tensorboard", job_id, job_id, "--logdir", tmp_path, "--url", service.url)
        assert shown.stdout == f"{folder}\n"
        return {path.name: path.read_bytes() for path in folder.glob("events*")}

    worker.report(assignment, started(), point(1, 0.1), point(2, None, 3, val_f1=0.5), epoch(1, 4))
    first = write()
    assert write() == first
    worker.report(assignment, point(3, 0.25))
    ((name, content),) = write().items()
    assert content.startswith(first[name])
    one, two, three = scalars(folder, "loss")
    assert (one, math.isnan(two[1]), three) == ((1, pytest.approx(0.1)), True, (3, 0.25))
    assert (scalars(folder, "val_f1"), scalars(folder, "epoch/loss")) == ([(2, 0.5)], [(1, 4)])

    (folder / name).write_bytes(content[:-5])
    write()
    assert [step for step, _ in scalars(folder, "grad_norm")] == [1, 2, 3]


def test_a_running_tensorboard_follows_a_job_through_a_crash(service, tmp_path):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    first = worker.take()
    board = plugin_event_accumulator.EventAccumulator(str(tmp_path / job_id))

    def shows(wanted):
        if not (tmp_path / job_id).exists() or "loss" not in board.Reload().Tags()["tensors"]:
            return False
        return [(e.step, e.tensor_proto.float_val[0]) for e in board.Tensors("loss")] == wanted

    with Client(service.url) as client, ThreadPoolExecutor() as threads:
        following = threads.submit(client.tensorboard, job_id, tmp_path, follow=True)
        try:
            worker.report(first, started(), point(1), point(2), point(3), progressed(1, 3))
            wait_until(lambda: shows([(1, 1), (2, 1), (3, 1)]), "the first points")
            worker.exit(first, "crashed")
            second = worker.take()
            worker.report(second, started(0, step=1), point(2, 5))
            wait_until(lambda: shows([(1, 1), (2, 5)]), "the void points to go")
            worker.report(second, point(4, 6))
            worker.exit(second)
            assert following.result(60) == {job_id: tmp_path / job_id}
        finally:
            service.clear()
    assert shows([(1, 1), (2, 5), (4, 6)])
    assert scalars(tmp_path / job_id, "loss") == [(1, 1), (2, 5), (4, 6)]


def test_a_comparison_stands_for_its_jobs(service, tmp_path):
    service.fake()
    with Client(service.url) as client:
        group = client.submit_comparison(TINY_JOB, ["single", {"strategy": "ddp", "devices": 2}])
        folders = client.tensorboard(group.id, tmp_path)
    assert list(folders) == [variant.job_id for variant in group.results]


def test_mistakes_are_named(service, tmp_path, monkeypatch):
    def refusal(logdir):
        words = "tensorboard", "job_none", "--logdir", logdir, "--url", service.url
        return call(*words, expect=2).stderr

    assert "job_none" in refusal(tmp_path / "runs")
    assert not (tmp_path / "runs").exists()
    assert "is a file" in refusal(__file__)
    monkeypatch.setattr("trainport.extras.find_spec", lambda _: None)
    assert "pip install 'tensorboard>=" in refusal(tmp_path)
