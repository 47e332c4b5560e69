"""Worker calls reach one able worker, outlast its loss, and end with their caller.

Exports stand for all worker calls here.
"""

import asyncio
import socket

import pytest

from tests.service.samples import ARRAY_METADATA
from tests.support.cluster import wait_until
from tests.support.fake_worker import offer
from trainport.metadata import ModelMetadata
from trainport.protocol import MAX_CALLS_PER_WORKER, SyncRequest
from trainport.settings import ServiceSettings
from trainport_service.cluster.workers import check_in
from trainport_service.database.opening import open_database
from trainport_service.errors import Rejection
from trainport_service.runtime import Runtime
from trainport_service.serving.state import Target
from trainport_service.worker_calls import trained


@pytest.fixture
def worker(service):
    return service.fake(extras=["onnx"])


@pytest.fixture
def job_id(service, worker):
    return service.trained(worker, ARRAY_METADATA)


@pytest.fixture
def export(service, meanwhile):
    return lambda job_id: meanwhile(service.http.get, f"/v1/jobs/{job_id}/artifacts/model.onnx")


def listed(service, job_id):
    return "model.onnx" in [a["name"] for a in service.get(f"/v1/jobs/{job_id}/artifacts")["data"]]


def test_an_export_is_made_once_and_kept_until_the_weights_change(
    service, worker, job_id, export, refused
):
    replies = [export(job_id), export(job_id)]
    call = worker.take_call()
    assert call.weights.url.startswith(f"/v1/workers/calls/{call.id}/")
    assert worker.answer(call, b"graph").status_code == 204
    assert [reply.result().content for reply in [*replies, export(job_id)]] == [b"graph"] * 3
    assert listed(service, job_id)
    late = worker.sync(calls=[call.id])
    assert (late.calls, late.kill) == ([], [])

    service.order("resume", job_id, epochs=9)
    assignment = worker.take()
    worker.put_artifact(assignment, "model.safetensors", b"second")
    assert not listed(service, job_id)
    reply, call = export(job_id), worker.take_call()
    worker.put_artifact(assignment, "model.safetensors", b"third")
    assert worker.fetch(call.weights) == b"second"
    worker.answer(call, b"outdated")
    refused(reply.result(), 409, "model_replaced")
    assert not listed(service, job_id)


def test_a_lost_reply_is_repeated_and_a_failure_has_the_workers_words(
    worker, job_id, export, refused
):
    reply = export(job_id)
    (lost,) = worker.call_sync(wait_seconds=60).json()["calls"]
    call = worker.take_call()
    assert call.id == lost["id"]
    assert worker.sync().calls == []
    worker.fail(call, "export_failed", "aten::odd has no ONNX form.")
    assert "aten::odd" in refused(reply.result(), 502, "errand_failed")["detail"]


def test_only_workers_with_the_extras_get_it_and_only_so_many_each(service, worker, export):
    jobs = [service.trained(worker, ARRAY_METADATA) for _ in range(MAX_CALLS_PER_WORKER + 1)]
    plain = service.fake("plain")
    replies, calls = list(map(export, jobs)), []
    while len(calls) < MAX_CALLS_PER_WORKER:
        calls += worker.sync(wait_seconds=60).calls
    assert len(calls) == MAX_CALLS_PER_WORKER
    assert worker.sync(wait_seconds=0.3).calls == plain.sync().calls == []
    for call in calls:
        worker.answer(call, b"graph")
    worker.answer(worker.take_call(), b"graph")
    assert {reply.result().status_code for reply in replies} == {200}


def test_with_no_able_worker_the_caller_learns_what_to_start(service, worker, job_id, refused):
    model = {"name": "huggingface", "repo": "some/model"}
    large = service.trained(worker, ARRAY_METADATA | {"model": model})
    reply = service.http.post(f"/v1/jobs/{large}/predict")
    assert "trainport[huggingface]" in refused(reply, 503, "no_worker")["detail"]
    worker.sync(leaving=True)
    reply = service.http.post(f"/v1/jobs/{job_id}/predict")
    assert "`trainport worker`" in refused(reply, 503, "no_worker")["detail"]


@pytest.mark.parametrize("ending", ["leaves", "is started again"])
def test_a_call_moves_on_when_its_worker_goes(service, worker, job_id, export, refused, ending):
    reply, first = export(job_id), worker.take_call()
    if ending == "leaves":
        heir = service.fake("heir", extras=["onnx"])
        worker.sync(leaving=True)
    else:
        heir = service.fake(extras=["onnx"], online=False)
    second = heir.take_call()
    worker.calls = [first.id]
    refused(worker.answer(first, b"stale"), 409, "errand_ended")
    refused(worker.http.get(first.weights.url), 409, "errand_ended")
    heir.answer(second, b"graph")
    assert reply.result().content == b"graph"


def test_a_call_that_finds_no_room_goes_to_each_other_worker_once(
    service, worker, job_id, export, refused
):
    reply, call = export(job_id), worker.take_call()
    other = service.fake("other", extras=["onnx"])
    worker.fail(call, "disk_full")
    assert worker.sync().calls == []
    other.fail(other.take_call(), "disk_full")
    assert "disk_full" in refused(reply.result(), 502, "errand_failed")["detail"]


def test_a_worker_with_a_full_disk_gets_no_call(worker, job_id, export, refused):
    worker.offer["problems"] = [{"code": "disk_full", "message": "The disk is full."}]
    worker.sync()
    assert (
        "On fake: The disk is full." in refused(export(job_id).result(), 503, "no_worker")["detail"]
    )


def test_the_caller_is_told_when_the_last_able_worker_goes(worker, job_id, export, refused):
    reply = export(job_id)
    worker.take_call()
    worker.sync(leaving=True)
    assert "trainport[onnx]" in refused(reply.result(), 503, "no_worker")["detail"]


def test_a_call_is_killed_when_its_caller_hangs_up(service, worker, job_id):
    before = set(service.files())
    with socket.create_connection((service.http.base_url.host, service.http.base_url.port)) as link:
        path = f"/v1/jobs/{job_id}/artifacts/model.onnx"
        link.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        call = worker.take_call()
    assert worker.sync(wait_seconds=60).kill == [call.id]
    assert worker.sync(calls=[call.id], stopping=[call.id]).kill == []
    wait_until(lambda: set(service.files()) == before, "its files to go")


@pytest.mark.parametrize(
    ("kind", "limit"), [("export", "MAX_CALL_SECONDS"), ("merge", "MAX_MERGE_SECONDS")]
)
def test_a_call_that_takes_too_long_is_given_up(tmp_path, monkeypatch, kind, limit):
    monkeypatch.setattr(trained, limit, 0.05)
    monkeypatch.setattr(trained, "_check_export", lambda *_: None)
    settings = ServiceSettings(data_dir=tmp_path)
    target = Target("job", {}, ModelMetadata.model_validate(ARRAY_METADATA), runs_code=False)
    request = SyncRequest(worker=offer(extras=["onnx"]))

    async def run(runtime):
        async with runtime.running():
            await runtime.write(check_in, runtime.store.leases, request)
            with pytest.raises(Rejection, match="No worker finished"):
                await trained.run_call(runtime, target, kind)
            assert not runtime.calls.any_waiting

    with open_database(settings) as database:
        asyncio.run(run(Runtime(database, settings)))
