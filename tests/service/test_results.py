"""Epochs, warnings, logs, checkpoints and artifacts."""

import csv
import hashlib
import random
import socket

import pytest

from tests.support.cluster import TINY_JOB, wait_until
from tests.support.fake_worker import epoch, log, progress, started
from trainport import result_pack


@pytest.fixture
def run(service):
    """A worker, and its assignment for a job on two ranks."""
    worker = service.fake()
    service.submit(TINY_JOB | {"parallel": "ddp"})
    return worker, worker.take()


def test_a_job_shows_its_latest_hundred_epochs_and_metrics_has_them_all(service, run):
    worker, assignment = run
    for first in range(1, 1500, 500):
        numbers = range(first, first + 500)
        worker.report(assignment, *(epoch(n, 1 / n, abs(n - 7), val_mae=n) for n in numbers))
    job = service.job(assignment.job_id)
    assert [loss["epoch"] for loss in job["losses"]] == [*range(1401, 1501)]
    assert (job["best"]["epoch"], job["progress"]["epoch"]) == (7, 1500)
    assert [row["epoch"] for row in service.metrics(job["id"])] == [*range(1, 1501)]
    assert [event["id"] for event in service.events(job["id"])] == [*range(1, 1503)]
    reply = service.call("GET", f"/v1/jobs/{job['id']}/metrics?format=csv&after=2")
    rows = list(csv.DictReader(reply.text.splitlines()))
    assert reply.headers["content-type"].startswith("text/csv")
    assert [(float(r["loss"]), float(r["val_mae"])) for r in rows] == [
        (1 / n, n) for n in range(3, 1501)
    ]


def test_a_metric_name_is_never_a_formula_in_csv(service, run):
    worker, assignment = run
    worker.report(assignment, epoch(1, None, **{"=1+1": 2}))
    text = service.call("GET", f"/v1/jobs/{assignment.job_id}/metrics?format=csv").text
    (row,) = csv.DictReader(text.splitlines())
    assert (row["loss"], row["'=1+1"]) == ("", "2.0")


def test_a_later_attempt_voids_what_it_trains_again(service, run):
    worker, first = run
    losses = [None, 3, 3, 1, 2]
    worker.report(first, started(), *(epoch(n, 1, loss) for n, loss in enumerate(losses, 1)))
    for step in (3, 5):
        worker.put_checkpoint(first, step, epoch=step)
    assert service.job(first.job_id)["best"]["epoch"] == 4
    worker.exit(first, "crashed")

    second = worker.take()
    worker.report(second, started(3))
    job = service.job(first.job_id)
    assert [loss["epoch"] for loss in job["losses"]] == [1, 2, 3]
    assert (job["best"]["epoch"], job["checkpoint"]["step"], len(service.files())) == (2, 3, 1)
    worker.report(second, epoch(2, 1, 9), epoch(4, 1, 0), epoch(4, 1, 5))
    assert [row["val_loss"] for row in service.metrics(job["id"])] == [None, 9, 3, 5]
    assert service.job(job["id"])["best"]["epoch"] == 3
    attempts = [event["attempt"] for event in service.events(job["id"]) if event["type"] == "epoch"]
    assert attempts == [1] * 5 + [2] * 3


def test_progress_and_warnings_become_events_and_a_job_lists_each_warning_once(service, run):
    worker, assignment = run
    warned = {"type": "warning", "warning": {"code": "slow", "message": "It is slow."}}
    moved = {"type": "progress", "progress": progress(1, 7) | {"eta_seconds": 4}}
    worker.report(assignment, warned, moved, warned)
    job = service.job(assignment.job_id)
    assert (job["warnings"], job["progress"]["step"]) == ([warned["warning"]], 7)
    assert [e["type"] for e in service.events(job["id"])[2:]] == ["warning", "progress", "warning"]
    worker.exit(assignment, "failed")
    assert service.job(job["id"])["progress"]["eta_seconds"] is None


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", "[rank 0] a\n[rank 0] <b>\r\ufffd\n[rank 1] c\n[rank 1] d\n[rank 0] e\n"),
        ("rank=1", "c\nd\n"),
        ("tail=2", "[rank 1] d\n[rank 0] e\n"),
        ("tail=2&rank=0", "<b>\r\ufffd\ne\n"),
        ("tail=9&rank=1", "c\nd\n"),
        ("tail=0", ""),
        ("rank=5", ""),
    ],
)
def test_logs_are_plain_text_by_rank_and_from_the_end(service, run, query, expected):
    worker, assignment = run
    worker.report(assignment, log("a\n<b>\r\0\n"), log("c\nd\n", 1), log(""), log("e"))
    reply = service.call("GET", f"/v1/jobs/{assignment.job_id}/logs?{query}")
    assert reply.text == expected
    assert reply.headers["content-type"] == "text/plain; charset=utf-8"
    assert reply.headers["x-content-type-options"] == "nosniff"


def test_followed_logs_are_live_and_end_with_the_job(service):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment = worker.take()
    with service.http.stream("GET", f"/v1/jobs/{job_id}/logs?follow=true") as reply:
        lines = reply.iter_lines()
        worker.report(assignment, log("live\n"))
        assert next(lines) == "live"
        flood = [f"{n:0>200000}" for n in range(15)]
        worker.report(assignment, *(log(f"{line}\n") for line in flood))
        worker.exit(assignment)
        assert list(lines) == flood


def test_a_log_that_its_worker_does_not_cap_is_capped(service):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment = worker.take()
    for _ in range(8):
        worker.report(assignment, log("x" * (3 * 2**20 - 1) + "\n"))
    assert len(service.logs(job_id)) == 18 * 2**20


def test_the_newest_two_checkpoints_are_kept_and_offered_newest_first(service, run):
    worker, assignment = run
    for step, content in [(1, b"a"), (2, b"b"), (3, b"c"), (3, b"c"), (3, b"other"), (1, b"late")]:
        assert worker.put_checkpoint(assignment, step, content, epoch=1).status_code == 204
    events = [event for event in service.events(assignment.job_id) if event["type"] == "checkpoint"]
    assert [event["data"]["step"] for event in events] == [1, 2, 3, 3]
    assert service.job(assignment.job_id)["checkpoint"] == {"epoch": 1, "step": 3, "size_bytes": 5}
    assert sorted(path.read_bytes() for path in service.files()) == [b"b", b"other"]
    worker.exit(assignment, "stopped")
    stored = [checkpoint.parts[0] for checkpoint in worker.take().checkpoints]
    assert [worker.http.get(file.url).content for file in stored] == [b"other", b"b"]
    assert stored[0].sha256 == hashlib.sha256(b"other").hexdigest()


def test_an_upload_that_is_damaged_or_cut_off_leaves_the_last_whole_one(service, run, refused):
    worker, assignment = run
    worker.put_checkpoint(assignment, 1)
    refused(worker.put_checkpoint(assignment, 1, b"bad", sha256="0" * 64), 400, "checksum_mismatch")
    path = f"/v1/workers/assignments/{assignment.id}/checkpoint?epoch=0&step=2&sha256={'0' * 64}"
    with socket.create_connection(("127.0.0.1", service.http.base_url.port)) as connection:
        head = f"PUT {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000000\r\n\r\n"
        connection.sendall(head.encode() + bytes(2_000_000))
        wait_until(lambda: len(service.files()) == 2, "the temporary file")
    wait_until(lambda: len(service.files()) == 1, "its removal")
    assert service.files()[0].read_bytes() == b"state"
    assert service.job(assignment.job_id)["checkpoint"]["step"] == 1


def test_an_upload_is_refused_if_its_attempt_ends_while_it_is_sent(service, run, refused):
    worker, assignment = run
    content = bytes(2_000_000)

    def slowly():
        yield content
        wait_until(service.files, "the temporary file")
        worker.exit(assignment, "failed")

    sha256 = hashlib.sha256(content).hexdigest()
    refused(
        worker.put_artifact(assignment, "late", slowly(), sha256=sha256), 409, "assignment_ended"
    )
    assert service.files() == []


def test_artifacts_are_listed_replaced_and_downloaded(service, run, refused):
    worker, assignment = run
    content = random.Random(0).randbytes(2_500_000)
    for name, data in [("model.safetensors", b"old"), ("model.safetensors", content), ("a", b"")]:
        assert worker.put_artifact(assignment, name, data).status_code == 204
    for name in ("%2E%2E%2Fup", "%2Froot", "a%5Cb", "a%0Db", "a" * 201):
        refused(worker.put_artifact(assignment, name), 422, "invalid_request")
    assert len(service.files()) == 2

    path = f"/v1/jobs/{assignment.job_id}/artifacts"
    assert service.get(path, limit=1)["has_more"]
    (listed,) = service.get(path, after="a")["data"]
    reply = service.call("GET", f"{path}/model.safetensors")
    assert (reply.content, listed["size_bytes"]) == (content, len(content))
    assert reply.headers["etag"] == f'"{hashlib.sha256(content).hexdigest()}"'
    assert reply.headers["content-disposition"] == 'attachment; filename="model.safetensors"'
    cached = service.http.get(reply.url, headers={"If-None-Match": reply.headers["etag"]})
    assert cached.status_code == 304
    problem = refused(service.http.get(f"{path}/model.safetensor"), 404, "not_found")
    assert "Did you mean 'model.safetensors'?" in problem["detail"]
    for file in service.files():
        file.unlink()
    refused(service.http.get(reply.url), 404, "file_missing")


def test_small_artifacts_are_stored_together_or_not_at_all(service, run, refused):
    worker, assignment = run
    files = {"model.json": b"{}", "model.safetensors": b"same", "last.safetensors": b"same"}
    body, listing = result_pack.encode(files), f"/v1/jobs/{assignment.job_id}/artifacts"

    def put(content, hashed=None):
        params = {"sha256": hashlib.sha256(hashed or content).hexdigest()}
        path = f"/v1/workers/assignments/{assignment.id}/artifacts"
        return worker.http.put(path, params=params, content=content)

    refused(put(body[:-1], hashed=body), 400, "checksum_mismatch")
    for bad in (body[:-1], b"", result_pack.encode({"../model.json": b"{}"})):
        refused(put(bad), 422, "invalid_request")
    assert service.get(listing)["data"] == []
    assert [put(body).status_code for _ in range(2)] == [204, 204]
    # Two names share a file, which must outlast the replacement of one of them.
    worker.put_artifact(assignment, "last.safetensors", b"newer")
    stored = {name: service.artifact(assignment.job_id, name) for name in files}
    assert stored == files | {"last.safetensors": b"newer"}
    worker.exit(assignment)
    refused(put(body), 409, "assignment_ended")
