"""Reading a job's events as they happen."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice

import httpx
import pytest

from tests.support.cluster import TINY_JOB
from tests.support.fake_worker import epoch
from tests.support.nginx import nginx_before


@contextmanager
def stream(client, job_id, **options):
    def parse(lines):
        fields = {}
        for line in lines:
            if line:
                name, _, value = line.partition(": ")
                fields[name] = value
            elif "data" in fields:
                event = json.loads(fields.pop("data"))
                assert (fields["id"], fields["event"]) == (str(event["id"]), event["type"])
                yield event

    with client.stream("GET", f"/v1/jobs/{job_id}/stream", **options) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        yield parse(reply.iter_lines())


@pytest.fixture
def nginx(service, tmp_path):
    """A client that reaches the service through nginx, with all of its proxy settings unchanged."""
    with (
        nginx_before(service.url, tmp_path) as url,
        httpx.Client(base_url=url, timeout=30, trust_env=False) as client,
    ):
        yield client


def test_a_long_poll_holds_until_there_is_an_event(service):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment, path = worker.take(), f"/v1/jobs/{job_id}/events"
    assert service.get(path, after=2, wait=0.05) == {"data": [], "has_more": False}
    assert service.get(path, limit=1, wait=60)["has_more"]
    with ThreadPoolExecutor() as pool:
        for number in range(1, 30):
            held = pool.submit(service.get, path, after=number + 1, wait=60)
            worker.report(assignment, epoch(number))
            assert [event["data"]["epoch"] for event in held.result(30)["data"]] == [number]


def test_a_stream_closes_at_a_pause_and_replays_past_it_after_a_resume(service):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment = worker.take()
    with stream(service.http, job_id) as events:
        service.order("pause", job_id)
        worker.exit(assignment, "stopped")
        assert [event["data"]["status"] for event in events] == ["queued", "running", "paused"]
    service.order("resume", job_id)
    with stream(service.http, job_id) as events:
        assignment = worker.take()
        for first in (1, 501, 1001):
            worker.report(assignment, *map(epoch, range(first, first + 500)))
        worker.exit(assignment)
        assert list(events) == service.events(job_id)
    for options, ids in [
        ({"params": {"after": 1504}}, [1505, 1506]),
        ({"params": {"after": 1}, "headers": {"Last-Event-ID": "1505"}}, [1506]),
        ({"headers": {"Last-Event-ID": "1506"}}, []),
    ]:
        with stream(service.http, job_id, **options) as events:
            assert [event["id"] for event in events] == ids


def test_a_stream_behind_nginx_is_live_and_reopens_with_no_gap_or_repeat(service, nginx):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment = worker.take()
    with stream(nginx, job_id) as events:
        seen = list(islice(events, 2))
        worker.report(assignment, epoch(1))
        seen.append(next(events))
        worker.report(assignment, epoch(2))
    worker.report(assignment, epoch(3))
    with stream(nginx, job_id, headers={"Last-Event-ID": str(seen[-1]["id"])}) as events:
        seen += islice(events, 2)
        worker.exit(assignment)
        seen += events
    assert seen == service.events(job_id)
    assert len(seen) == 6


def test_200_streams_and_held_calls_neither_block_the_api_nor_its_shutdown(own_service):
    service = own_service(lease_seconds=600)
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment = worker.take()
    limits = httpx.Limits(max_connections=None)
    with ExitStack() as stack:
        client = stack.enter_context(
            httpx.Client(base_url=service.url, limits=limits, timeout=60, trust_env=False)
        )
        held = []
        for path in ("?wait=60", "/events?after=9&wait=60", "/logs?follow=true"):
            connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)
            held.append(stack.enter_context(connection))
            connection.sendall(f"GET /v1/jobs/{job_id}{path} HTTP/1.0\r\n\r\n".encode())
        sync = stack.enter_context(ThreadPoolExecutor()).submit(worker.sync, wait_seconds=60)
        streams = [
            stack.enter_context(stream(client, job_id, params={"after": 2})) for _ in range(200)
        ]
        worker.report(assignment, epoch(1))
        assert {next(events)["type"] for events in streams} == {"epoch"}
        assert service.job(job_id)["progress"]["epoch"] == 1

        assert service.service.stop() == 0
        # A waiter that had been cut off, and not woken, would raise or give no 200.
        assert [event for events in streams for event in events] == []
        assert [connection.recv(12) for connection in held] == [b"HTTP/1.1 200"] * 3
        assert sync.result().run == []
    assert "Traceback" not in service.service.output()
