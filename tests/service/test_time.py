"""Back-off, timeouts and leases, on a clock that the test moves."""

import pytest

from tests.service.bench import LEASE_SECONDS, Bench
from tests.support.fake_worker import exited, offer, started
from trainport.resources import JobError
from trainport.spec import ResumeRequest
from trainport_service import queue
from trainport_service.cluster import reports
from trainport_service.errors import Rejection
from trainport_service.storage import Upload

WORKER = offer(boot=1)


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as opened:
        yield opened


def wait_for_assignment(bench):
    """The next assignment, and the seconds until it came."""
    for waited in range(100):
        if run := bench.sync(WORKER).run:
            return run[0], waited
        bench.wait(1)
    raise AssertionError("the job is stuck")


def test_back_off_doubles_up_to_30_seconds_and_a_new_checkpoint_resets_it(bench):
    bench.submit(max_attempts=100)
    assignment, _ = wait_for_assignment(bench)
    waits = []
    for step in [1, None, None, None, 1, None, None, None, 2, None]:
        if step:
            bench.checkpoint(assignment, step)
        bench.report(assignment, exited("crashed"))
        assignment, waited = wait_for_assignment(bench)
        waits.append(waited)
    assert waits == [0, 1, 2, 4, 8, 16, 30, 30, 0, 1]


def test_a_job_that_backs_off_says_so_blocks_nobody_and_outlives_a_restart(bench):
    job_id = bench.submit()
    for _ in range(2):
        bench.report(wait_for_assignment(bench)[0], exited("crashed"))
    bench.restart()
    assert "Backing off for 1 s" in bench.job(job_id).status_reason
    assert bench.job(bench.submit()).status == "running"
    bench.wait(1)
    assert bench.job(job_id).status == "running"


def test_the_timeout_counts_running_time_since_the_last_resume(bench):
    job_id = bench.submit(timeout_seconds=25)
    bench.wait(10)
    left = []
    for outcome in ("stopped", "stopped", "failed"):
        assignment, _ = wait_for_assignment(bench)
        left.append(assignment.seconds_left)
        bench.wait(20)
        bench.report(assignment, exited(outcome))
    bench.store.write(queue.resume, job_id, ResumeRequest())
    assert [*left, wait_for_assignment(bench)[0].seconds_left] == [25, 5, 0, 25]


@pytest.mark.parametrize("break_in_service", ["freeze", "restart"])
def test_a_break_in_the_service_gives_each_lease_one_fresh_term(bench, break_in_service):
    job_id = bench.submit()
    wait_for_assignment(bench)
    bench.clock.seconds += 10 * LEASE_SECONDS
    if break_in_service == "restart":
        bench.restart()
    bench.wait(LEASE_SECONDS - 1)
    assert bench.job(job_id).status == "running"
    bench.wait(2)
    assert bench.job(job_id).attempts[0].end_reason == "worker_lost"


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_setting_the_wall_clock_neither_ends_a_lease_nor_reorders_jobs(bench, jump):
    first = bench.submit()
    wait_for_assignment(bench)
    bench.clock.wall_offset = jump
    bench.wait(5)
    second = bench.submit()
    assert [(job.id, job.status) for job in bench.jobs()] == [
        (second, "running"),
        (first, "running"),
    ]


def test_a_late_check_fails_a_job_only_if_it_still_waits(bench):
    begun, waiting = bench.submit(), bench.submit(parallel={"devices": 2})
    wait_for_assignment(bench)
    for job_id in (begun, waiting, "job_deleted"):
        bench.store.write(queue.fail_waiting, job_id, JobError(code="user_code", message="No."))
    assert bench.job(begun).status == "running"
    assert (bench.job(waiting).status, bench.job(waiting).error.code) == ("failed", "user_code")


@pytest.mark.parametrize(("stop", "epochs"), [(queue.cancel, None), (queue.pause, 9)])
def test_a_resume_that_must_wait_for_the_job_to_stop_says_so(bench, stop, epochs):
    job_id = bench.submit()
    wait_for_assignment(bench)
    bench.store.write(stop, job_id)
    with pytest.raises(Rejection, match=r"still stopping.*\?wait=60"):
        bench.store.write(queue.resume, job_id, ResumeRequest(epochs=epochs))


def test_a_job_at_rest_warns_for_as_long_as_its_weights_lag_behind_its_checkpoint(bench):
    job_id, warned = bench.submit(max_attempts=1), []
    for step, outcome in enumerate(["crashed", "failed", "crashed"]):
        assignment, _ = wait_for_assignment(bench)
        bench.checkpoint(assignment, step)
        if outcome == "failed":
            upload = Upload("weights", "0", 0)
            bench.store.write(reports.take_artifact, assignment.id, upload, "model.safetensors")
        bench.report(assignment, exited(outcome))
        warned.append([warning.code for warning in bench.job(job_id).warnings])
        bench.store.write(queue.resume, job_id, ResumeRequest())
    assert warned == [["weights_outdated"], [], ["weights_outdated"]]


def test_a_job_keeps_the_check_that_its_ranks_made(bench):
    job_id = bench.submit()
    check = {"parameters": 3, "trainable_parameters": 2, "input_shapes": [], "output_shapes": []}
    bench.report(wait_for_assignment(bench)[0], started() | {"check": check}, started())
    assert bench.job(job_id).check.model_dump() == check
