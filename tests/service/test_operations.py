"""Metrics, request ids and pruning."""

import json
import re
from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.commands import call
from tests.service.bench import Bench
from tests.support.cluster import TINY_JOB
from trainport.keys import new_secret
from trainport.spec import ResumeRequest
from trainport_service import queue
from trainport_service.jobs import pruning
from trainport_service.web.request_log import MAX_FAILURES_PER_MINUTE


def scrape(service):
    families = text_string_to_metric_families(service.call("GET", "/metrics").text)
    return {
        (
            sample.name.removeprefix("trainport_"),
            *(v for _, v in sorted(sample.labels.items())),
        ): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.fixture
def logged(service):
    start = len(service.service.output())
    return lambda: service.service.output()[start:]


def test_metrics_show_jobs_attempts_devices_and_the_wait(service):
    assert scrape(service)["queue_oldest_wait_seconds",] == 0
    worker = service.fake(devices=3)
    service.submit(TINY_JOB)
    worker.exit(worker.take(), "crashed")
    service.submit(TINY_JOB | {"parallel": {"devices": 3}})
    found = scrape(service)
    assert [found["jobs", status] for status in ("queued", "running", "failed")] == [1, 1, 0]
    assert (found["attempts", "crashed"], found["workers", "online"]) == (1, 1)
    assert (found["devices", "cpu", "busy"], found["devices", "cpu", "free"]) == (1, 2)
    assert 0 < found["queue_oldest_wait_seconds",] < scrape(service)["queue_oldest_wait_seconds",]
    assert found["disk_free_bytes",] > found["webhook_deliveries", "pending"] == 0


def test_requests_are_counted_by_template_so_that_callers_add_no_labels(service):
    def stray(word):
        service.http.get(f"/v1/jobs/{word}")
        service.http.get(f"/{word}")
        service.http.request(word, "/v1/jobs")
        return scrape(service)

    stray("COPY")
    before, after = stray("MOVE"), stray("LOCK")
    key = ("http_requests_total", "GET", "/v1/jobs/{job_id}", "404")
    assert (after[key] - before[key], after.keys()) == (1, before.keys())


def test_a_request_id_comes_back_and_marks_the_lines_of_the_writer(service, logged):
    reply = service.call("POST", "/v1/jobs", json=TINY_JOB, headers={"X-Request-Id": "mine-1"})
    job_id = reply.json()["id"]
    made = service.call("POST", f"/v1/jobs/{job_id}/cancel").headers["x-request-id"]
    assert reply.headers["x-request-id"] == "mine-1"
    assert f"{job_id} is queued [mine-1]" in logged()
    assert f"{job_id} is cancelled [{made}]" in logged()
    assert re.search(rf"POST /v1/jobs/{job_id}/cancel by local: 200 in \d+ ms \[{made}\]", logged())


def test_the_log_has_failures_but_no_polls_no_flood_and_no_key(service, logged):
    key, worker = new_secret(), service.fake()
    for given in ("two words", "x" * 65, key[:40]):
        reply = service.http.delete(f"/v1/files/{key}", headers={"X-Request-Id": given})
        assert f"[{reply.headers['x-request-id']}]" in logged()
        assert given not in logged()
    quiet = logged()
    worker.sync()
    service.get("/v1/jobs")
    assert logged() == quiet
    for _ in range(3 * MAX_FAILURES_PER_MINUTE):
        service.http.get("/v1/models", params={"key": key})
    assert MAX_FAILURES_PER_MINUTE <= logged().count("/v1/models") <= 2 * MAX_FAILURES_PER_MINUTE
    assert key not in logged()


def test_prune_deletes_ended_jobs_with_their_files_and_a_dry_run_only_counts(service):
    def prune(*flags, **options):
        return call("prune", "--url", service.url, "--older-than", *flags, **options)

    worker = service.fake()
    service.trained(worker, {})
    running = service.submit(TINY_JOB)
    worker.put_checkpoint(worker.take(), step=1)
    assert (
        prune("1h").stdout == "Deleted 0 jobs, with 0 B of files, that ended at least 1 hour ago.\n"
    )
    counted = {"jobs": 1, "size_bytes": len(b"weights{}")}
    assert json.loads(prune("0s", "--dry-run", "--json").stdout) == counted | {"dry_run": True}
    assert len(service.files()) == 3
    assert json.loads(prune("0s", "--json").stdout) == counted | {"dry_run": False}
    assert [job["id"] for job in service.get("/v1/jobs")["data"]] == [running]
    assert len(service.files()) == 1
    assert "such as 12h" in prune("30", expect=2).stderr


def test_a_batch_spares_a_job_resumed_meanwhile_and_stops_when_its_time_is_up(
    tmp_path, monkeypatch
):
    with Bench(tmp_path) as bench:
        resumed, first, second = job_ids = [bench.submit() for _ in range(3)]
        for job_id in job_ids:
            bench.store.write(queue.cancel, job_id)
        before = bench.clock.now() + timedelta(seconds=1)
        assert bench.store.read(pruning.next_batch, before, "") == job_ids
        bench.store.write(queue.resume, resumed, ResumeRequest())
        monkeypatch.setattr(pruning, "BATCH_SECONDS", -1)
        assert bench.store.write(pruning.delete, before, job_ids)[1] == resumed
        assert bench.store.write(pruning.delete, before, job_ids[1:])[1] == first
        assert [job.id for job in bench.jobs()] == [second, resumed]


def test_without_keys_the_caller_is_the_local_admin(service):
    me = {"owner": "local", "role": "admin", "allow_code": False, "max_devices": None}
    assert service.get("/v1/me") == me
