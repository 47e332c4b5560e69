"""A checkpoint in parts counts only once all of them, from one writing, are stored."""

from hashlib import sha256

import pytest

from tests.support.cluster import TINY_JOB
from tests.support.fake_worker import started


@pytest.fixture
def run(service):
    worker = service.fake()
    service.submit(TINY_JOB | {"parallel": "ddp"})
    return worker, worker.take()


def put(worker, assignment, step, part, label="", **params):
    content = f"{step}.{part}{label}".encode()
    reply = worker.put_checkpoint(assignment, step, content, part=part, parts=2, **params)
    assert reply.status_code == 204, reply.text


def kept(service):
    return sorted(path.read_text() for path in service.files())


def offered(worker, assignment):
    return [[worker.fetch(part).decode() for part in each.parts] for each in assignment.checkpoints]


def test_only_a_whole_one_is_shown_and_lets_an_older_one_go(service, run):
    worker, assignment = run
    for step, part in [(1, 1), (1, 0), (2, 0), (2, 1), (3, 1)]:
        put(worker, assignment, step, part)
    assert service.job(assignment.job_id)["checkpoint"] == {"epoch": 0, "step": 2, "size_bytes": 6}
    assert kept(service) == ["1.0", "1.1", "2.0", "2.1", "3.1"]
    put(worker, assignment, 3, 0)
    put(worker, assignment, 3, 0)
    events = [event for event in service.events(assignment.job_id) if event["type"] == "checkpoint"]
    assert [event["data"]["step"] for event in events] == [1, 2, 3]
    worker.exit(assignment, "stopped")
    assert offered(worker, worker.take()) == [["3.0", "3.1"], ["2.0", "2.1"]]


def test_parts_of_two_attempts_or_two_writings_never_mix(service, run):
    worker, first = run
    put(worker, first, 1, 0, "a")
    worker.exit(first, "stopped")
    assert kept(service) == []
    (warning,) = service.job(first.job_id)["warnings"]
    assert "Only 1 of the 2 parts" in warning["message"]
    second = worker.take()
    put(worker, second, 1, 1, "b")
    worker.report(second, started())
    assert service.job(first.job_id)["checkpoint"] is None
    put(worker, second, 1, 0, "b")
    put(worker, second, 1, 0, "c", repeat=1)
    worker.exit(second, "stopped")
    third = worker.take()
    assert offered(worker, third) == [["1.0b", "1.1b"]]
    put(worker, third, 1, 0, "d")
    assert kept(service) == ["1.0b", "1.0d", "1.1b"]
    put(worker, third, 1, 1, "d")
    assert kept(service) == ["1.0d", "1.1d"]


def test_unfinished_ones_do_not_pile_up(service, run, refused):
    worker, assignment = run
    for step in range(1, 6):
        put(worker, assignment, step, 0)
    assert kept(service) == ["4.0", "5.0"]
    put(worker, assignment, 5, 1)
    put(worker, assignment, 4, 1)
    assert kept(service) == ["5.0", "5.1"]
    refused(worker.put_checkpoint(assignment, 6, part=2, parts=2), 422, "invalid_request")


def test_one_that_is_written_again_is_announced_once(service, run):
    worker, assignment = run
    for repeat, label in enumerate("ab"):
        for part in range(2):
            put(worker, assignment, 1, part, label, repeat=repeat)
    assert kept(service) == ["1.0b", "1.1b"]
    assert [event["type"] for event in service.events(assignment.job_id)].count("checkpoint") == 1


def test_weights_with_two_names_are_stored_once_and_for_as_long_as_either(service, run, refused):
    worker, assignment = run
    url = f"/v1/workers/assignments/{assignment.id}/artifacts/model.safetensors"
    params = {"sha256": sha256(b"best").hexdigest()}
    refused(worker.http.post(url, params=params), 422, "invalid_request")
    worker.put_artifact(assignment, "last.safetensors", b"best")
    for _ in range(2):
        assert worker.http.post(url, params=params).status_code == 204
    assert kept(service) == ["best"]
    worker.put_artifact(assignment, "last.safetensors", b"later")
    assert service.artifact(assignment.job_id, "model.safetensors") == b"best"
    worker.put_artifact(assignment, "model.safetensors", b"better")
    assert kept(service) == ["better", "later"]
    worker.http.post(url, params={"sha256": sha256(b"later").hexdigest()})
    worker.exit(assignment)
    pruned = service.call("POST", "/v1/prune", json={"older_than_seconds": 0}).json()
    assert (pruned["size_bytes"], kept(service)) == (len(b"later"), [])
