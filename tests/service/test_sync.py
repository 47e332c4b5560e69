"""The worker protocol: who is given what, and which writes count."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import TINY_JOB, wait_until
from tests.support.fake_worker import epoch, exited, started
from trainport import __version__


def end_reasons(job):
    return [attempt["end_reason"] for attempt in job["attempts"]]


def test_eight_workers_that_poll_at_once_run_one_job_once(service):
    job_id = service.submit(TINY_JOB)
    workers = [service.fake(f"racer-{n}", online=False) for n in range(8)]

    def poll(worker):
        return [assignment.job_id for _ in range(5) for assignment in worker.sync().run]

    with ThreadPoolExecutor(8) as pool:
        assert [taken for batch in pool.map(poll, workers) for taken in batch] == [job_id]


def test_a_held_sync_is_woken_by_a_submit_and_by_a_cancel(service):
    worker = service.fake()
    with ThreadPoolExecutor() as pool:
        for _ in range(10):
            held = pool.submit(worker.sync, wait_seconds=60)
            job_id = service.submit(TINY_JOB)
            (assignment,) = held.result(30).run
            held = pool.submit(worker.sync, wait_seconds=60)
            service.order("cancel", job_id)
            assert held.result(30).stop == [assignment.id]
            worker.exit(assignment, "stopped")


def test_an_idle_sync_writes_nothing(service):
    worker = service.fake()
    journal = service.data_dir / "service.db-wal"
    written, seen = journal.stat().st_mtime_ns, service.worker()["last_seen_at"]
    for _ in range(5):
        worker.sync(wait_seconds=0.01)
    assert journal.stat().st_mtime_ns == written
    assert service.worker()["last_seen_at"] > seen


def test_a_lost_reply_is_sent_again_as_the_same_attempt(service):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    (lost,) = worker.call_sync().json()["run"]
    assert worker.take().id == lost["id"]
    assert worker.sync().run == []
    assert service.job(job_id)["attempt"] == 1


def test_repeated_reports_count_once_and_a_gap_is_refused(service, refused):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment = worker.take()
    reports = [started(), epoch(1), epoch(2), exited("succeeded")]
    refused(worker.call_reports(assignment, reports[2:], first=2), 422, "invalid_request")
    refused(worker.call_reports(assignment, reports[::-1]), 422, "invalid_request")
    for first, end in [(0, 2), (0, 2), (1, 3), (0, 4), (2, 4)]:
        assert worker.call_reports(assignment, reports[first:end], first).status_code == 204
    kinds = [event["type"] for event in service.events(job_id)]
    assert kinds == ["status", "status", "epoch", "epoch", "status"]
    assert worker.sync().kill == []


def test_writes_to_an_assignment_that_has_ended_are_refused(service, refused):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    stale = worker.take()
    worker.exit(stale, "crashed")
    worker.take()
    for reply in (
        worker.call_reports(stale, [epoch(1)]),
        worker.put_checkpoint(stale, 1),
        worker.put_artifact(stale, "model.json", b"x" * 3_000_000),
        worker.call_reports(stale.model_copy(update={"id": "asg_unknown"}), [epoch(1)]),
    ):
        refused(reply, 409, "assignment_ended")
    assert (service.metrics(job_id), service.files()) == ([], [])


def test_a_name_belongs_to_one_worker_while_it_is_online(service, refused):
    first, second = service.fake(), service.fake(instance="elsewhere", online=False)
    assert "--name" in refused(second.call_sync(), 409, "name_taken")["detail"]
    refused(second.call_sync(protocol=0), 409, "protocol_mismatch")
    assert (service.worker()["status"], service.worker()["problems"]) == ("online", [])
    first.sync(leaving=True)
    second.sync()
    assert service.worker()["status"] == "online"


def test_a_worker_that_outlives_an_upgrade_is_told_so_and_costs_its_job_no_attempt(
    service, refused
):
    old = service.fake(version="0.1.0", instance="disk")
    job_id = service.submit(TINY_JOB | {"max_attempts": 1})
    old.take()
    service.service.stop()
    service.start_service()
    assert end_reasons(job := service.job(job_id)) == ["worker_stopped"]
    assert f"Install Trainport {__version__} on fake" in job["status_reason"]

    for worker in (old, service.fake("unknown", version="0.1.0", online=False)):
        detail = refused(worker.call_sync(protocol=1), 409, "protocol_mismatch")["detail"]
        assert f"Trainport 0.1.0 and the service {__version__}" in detail
        shown = service.worker(worker.offer["name"])
        assert shown["status"] == "offline"
        assert shown["problems"] == [{"code": "other_release", "message": detail, "device": None}]

    assert service.fake(instance="disk", online=False).take().job_id == job_id
    assert service.worker()["problems"] == []


@pytest.mark.parametrize("name", ["fake", "renamed"])
def test_a_later_boot_ends_the_attempts_of_the_earlier_one(service, refused, name):
    earlier, job_id = service.fake(instance="disk"), service.submit(TINY_JOB)
    stale = earlier.take()
    later = service.fake(name, instance="disk", online=False)
    assert later.take().attempt == 2
    assert end_reasons(service.job(job_id)) == ["worker_lost", None]
    refused(earlier.call_reports(stale, [epoch(1)]), 409, "assignment_ended")
    earlier.call_sync()
    assert service.job(job_id)["attempt"] == 2


def test_a_leaving_worker_hands_back_what_it_has_not_begun_and_stays_gone(service):
    worker = service.fake(devices=3)
    begun = service.submit(TINY_JOB | {"max_attempts": 1})
    assignment = worker.take()
    not_begun = service.submit(TINY_JOB | {"max_attempts": 1})
    assert worker.sync(leaving=True).run == []
    assert (service.worker()["status"], service.worker()["free_devices"]) == ("draining", 0)
    worker.exit(assignment, "stopped")
    worker.sync(leaving=True, wait_seconds=60)
    assert worker.sync().run == []
    assert service.worker()["status"] == "offline"
    for job in map(service.job, (begun, not_begun)):
        assert (job["status"], end_reasons(job)) == ("queued", ["worker_stopped"])


@pytest.mark.parametrize(
    ("order", "outcome", "status"),
    [
        (None, "failed", "failed"),
        ("pause", "succeeded", "succeeded"),
        ("cancel", "succeeded", "succeeded"),
        ("cancel", "crashed", "cancelled"),
        ("pause", "crashed", "paused"),
        ("cancel", "out_of_memory", "cancelled"),
    ],
)
def test_an_outcome_that_is_not_retried(service, order, outcome, status):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment = worker.take()
    if order:
        service.order(order, job_id)
    worker.exit(assignment, outcome)
    job = service.job(job_id)
    assert (job["status"], end_reasons(job)) == (status, [outcome])
    assert (job["error"] is not None) == (status == "failed")
    assert service.worker()["free_devices"] == 2


def test_crashes_are_retried_with_back_off_up_to_max_attempts_and_resume_counts_anew(service):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    worker.exit(worker.take(), "crashed")
    assert service.job(job_id)["status"] == "running"
    worker.exit(worker.take(), "crashed")
    worker.exit(worker.take(), "crashed")
    job = service.job(job_id)
    assert (job["status"], job["error"]["code"]) == ("failed", "crashed")
    assert "max_attempts" in job["status_reason"]
    assert "Backing off for 1 s" in service.events(job_id)[4]["data"]["status_reason"]
    assert service.order("resume", job_id)["error"] is None
    worker.exit(worker.take(), "crashed")
    assert end_reasons(service.job(job_id)) == ["crashed"] * 4 + [None]


@pytest.mark.parametrize("deterministic", [False, True])
def test_out_of_memory_halves_the_micro_batches_until_it_fails_with_advice(service, deterministic):
    spec = {"micro_batch_size": 5, "max_attempts": 1, "deterministic": deterministic}
    worker, job_id = service.fake(), service.submit(TINY_JOB | spec)
    for size, recomputes in [(5, None), (3, None), (2, None), (1, None), (1, True)]:
        assignment = worker.take()
        assert assignment.spec.micro_batch_size == size
        assert assignment.spec.activation_checkpointing == recomputes
        worker.exit(assignment, "out_of_memory")
    job = service.job(job_id)
    assert (job["status"], job["error"]["code"]) == ("failed", "out_of_memory")
    assert "smaller model" in job["error"]["message"]
    assert [warning["code"] for warning in job["warnings"]] == ["out_of_memory"] * 4
    assert ("undisturbed" in job["warnings"][0]["message"]) == deterministic


def test_a_job_shows_its_latest_twenty_attempts(service):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    for _ in range(21):
        worker.exit(worker.take(), "stopped")
    assert [attempt["number"] for attempt in service.job(job_id)["attempts"]] == [*range(3, 23)]


def test_a_lease_expires_with_nobody_polling_and_the_worker_may_come_back(own_service, refused):
    service = own_service(lease_seconds=1)
    job_id = service.submit(TINY_JOB | {"max_attempts": 2})
    worker = service.fake(online=False)
    stale = worker.take()
    service.service.wait_for_output(f"worker fake is offline\n.*{job_id} is queued")
    refused(worker.call_reports(stale, [epoch(1)]), 409, "assignment_ended")

    reply = worker.call_sync().json()
    assert (reply["kill"], [run["attempt"] for run in reply["run"]]) == ([stale.id], [2])
    assert worker.call_sync(stopping=[stale.id]).json()["kill"] == []
    job = service.wait(job_id)
    assert (job["status"], job["error"]["code"]) == ("failed", "worker_lost")


def test_a_held_sync_returns_in_time_to_renew_the_lease(own_service):
    service = own_service(lease_seconds=2)
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    worker.take()
    until = time.monotonic() + 2.5
    wait_until(lambda: worker.sync(wait_seconds=60) and time.monotonic() > until, "a whole lease")
    assert end_reasons(service.job(job_id)) == [None]
