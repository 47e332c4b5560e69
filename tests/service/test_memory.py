"""What the service does with an estimate, and after memory has run out. Workers are scripted."""

import itertools

import pytest

from tests.memory.test_placing import GB, profile_of
from tests.support.cluster import TINY_JOB, wait_until

_widths = itertools.count(30_000)


@pytest.fixture
def large_job():
    """Another each time, so that no earlier estimate is remembered for it."""
    return TINY_JOB | {
        "model": {"name": "mlp", "hidden": [next(_widths)] * 2},
        "optimizer": "adamw",
    }


def gpus(service, name, sizes, estimates=True):
    worker = service.fake(name, accelerator="cuda", online=False)
    worker.offer["devices"] = [{"name": "imaginary", "memory_bytes": n * GB} for n in sizes]
    worker.offer["memory_bytes"] = 500 * GB if estimates else None
    worker.sync()
    return worker


def answer(worker, billions, gigabytes_a_row=0.01):
    call = worker.take_call()
    assert call.kind == "estimate"
    worker.answer(call, profile_of(billions, gigabytes_a_row).model_dump_json().encode())


def test_a_small_job_starts_at_once_and_a_large_one_on_a_card_that_it_fits(service, large_job):
    worker = gpus(service, "mixed", [12, 24, 80])
    small = service.call("POST", "/v1/jobs", json=TINY_JOB).json()
    assert small["status"] == "running"
    worker.exit(worker.take())
    large = service.call("POST", "/v1/jobs", json=large_job).json()
    assert "estimate its memory" in large["status_reason"]
    answer(worker, billions=2)
    assert worker.take().devices == [2]


def test_a_job_whose_estimate_fails_starts_without_one(service, large_job):
    worker, job_id = gpus(service, "w", [12]), service.submit(large_job)
    worker.fail(worker.take_call(), "crashed")
    assert worker.take().job_id == job_id


def test_a_job_that_keeps_a_device_idle_does_not_wait_behind_others_estimates(service, large_job):
    busy = gpus(service, "busy", [12])
    service.submit(TINY_JOB)
    busy.take()
    for width in range(60_000, 60_005):
        larger = {
            "model": {"name": "mlp", "hidden": [width] * 2},
            "parallel": {"workers": ["busy"]},
        }
        service.submit(large_job | larger)
    assert busy.sync(wait_seconds=60).calls
    idle = gpus(service, "idle", [12])
    job_id = service.submit(large_job | {"parallel": {"workers": ["idle"]}})
    answer(idle, billions=0.1)
    assert idle.take().job_id == job_id


def test_it_waits_for_a_large_worker_that_is_away_and_fails_if_there_is_none(service, large_job):
    large = gpus(service, "large", [80])
    large.sync(leaving=True)
    small, job_id = gpus(service, "small", [24]), service.submit(large_job)
    answer(small, billions=2)
    wait_until(lambda: "large (offline)" in service.job(job_id)["status_reason"], "its reason")
    service.call("DELETE", f"/v1/workers/{service.worker('large')['id']}")
    job = service.wait(service.submit(large_job))  # The first one's estimate is remembered.
    assert (job["error"]["code"], job["attempt"]) == ("out_of_memory", 0)
    assert "24.0 GB" in job["error"]["message"]


def test_a_dry_runs_estimate_serves_the_job_that_follows(service, large_job, meanwhile):
    worker, spec = gpus(service, "w", [24] * 4), large_job | {"parallel": {"devices": 4}}
    reply = meanwhile(service.call, "POST", "/v1/jobs?dry_run=true", json=spec)
    answer(worker, billions=2, gigabytes_a_row=1)
    memory = reply.result().json()["memory"]
    assert (memory["fits"], memory["strategy"], memory["micro_batch_size"]) == (True, "fsdp", 7)
    service.submit(spec)
    assignment = worker.take()
    assert (assignment.strategy, assignment.spec.micro_batch_size) == ("fsdp", 7)


def test_recovery_goes_through_size_checkpointing_sharding_and_larger_cards(service):
    worker = gpus(service, "w", [12, 12, 24, 24], estimates=False)
    job_id = service.submit(TINY_JOB | {"micro_batch_size": 2, "parallel": {"devices": 2}})
    for expected in [
        (2, None, "ddp", [0, 1]),
        (1, None, "ddp", [0, 1]),
        (1, True, "ddp", [0, 1]),
        (1, True, "fsdp", [0, 1]),
        (1, True, "fsdp", [2, 3]),
    ]:
        taken = worker.take()
        sizes = taken.spec.micro_batch_size, taken.spec.activation_checkpointing
        assert (*sizes, taken.strategy, taken.devices) == expected
        worker.exit(taken, "out_of_memory")
    job = service.job(job_id)
    assert job["error"]["code"] == "out_of_memory"
    assert [warning["code"] for warning in job["warnings"]] == ["out_of_memory"] * 4


def test_recovery_leaves_alone_what_the_owner_has_set(service):
    fixed = {"activation_checkpointing": False, "parallel": {"strategy": "ddp", "devices": 2}}
    worker = gpus(service, "w", [12, 12], estimates=False)
    job_id = service.submit(TINY_JOB | {"micro_batch_size": 1} | fixed)
    worker.exit(worker.take(), "out_of_memory")
    assert "activation_checkpointing" in service.job(job_id)["error"]["message"]


def test_a_model_that_does_not_even_load_is_sharded_next(service):
    worker = gpus(service, "w", [12, 12], estimates=False)
    service.submit(TINY_JOB | {"parallel": {"devices": 2}})
    worker.exit(worker.take(), "failed", "out_of_memory")
    taken = worker.take()
    assert (taken.strategy, taken.spec.micro_batch_size) == ("fsdp", 50)


def test_after_memory_has_run_out_an_estimate_spares_further_tries(service):
    worker = gpus(service, "w", [12])
    service.submit(TINY_JOB | {"epochs": 17})
    worker.exit(worker.take(), "out_of_memory")
    answer(worker, billions=0.1, gigabytes_a_row=1)
    assert worker.take().spec.micro_batch_size == 7
