"""The rules of `plan`."""

import pytest

from service.scheduler import BEHIND, plan
from service.scheduling.model import Demand, KnownWorker, RunningJob, WaitingJob

RUNNING = {
    ".": None,
    "a": RunningJob("a", "ann"),
    "b": RunningJob("b", "bob"),
    "c": RunningJob("c", "bob"),
    "d": RunningJob("d", "bob"),
    "s": RunningJob("s", "bob", stopping=True),
    "U": RunningJob("U", "root", 5, 5),
}


def job(name, devices=1, owner="ann", priority=0, reserving=False, **demand):
    urgency = priority if owner == "root" else 0
    return WaitingJob(name, owner, priority, Demand(devices, **demand), urgency, reserving)


def urgent(name, devices=1, priority=5, **demand):
    return job(name, devices, "root", priority, **demand)


def worker(name, devices, accelerator="cpu", **fields):
    """`devices` has a dot for each free device, and a job of `RUNNING` for each that is held."""
    return KnownWorker(name, name, accelerator, [RUNNING[mark] for mark in devices], **fields)


def starts(jobs, workers, quotas=None):
    """For each job its worker and devices, and then those of any further node."""
    return {
        start.job_id: sum(start.shares.items(), ()) for start in plan(jobs, workers, quotas).starts
    }


def test_an_admins_priority_comes_before_fair_share_and_fair_share_before_age():
    jobs = [job("1"), job("2", owner="bob"), urgent("3"), job("4", owner="bob"), job("5")]
    assert list(starts(jobs, [worker("w", "a.....")])) == ["3", "2", "1", "4", "5"]


def test_devices_on_a_draining_worker_count_as_held_but_are_not_given_out():
    workers = [worker("old", "a.", status="draining"), worker("new", ".")]
    assert starts([job("1"), job("2", owner="bob")], workers) == {"2": ("new", [0])}


def test_a_job_takes_the_worker_that_it_fills_best():
    workers = [worker("roomy", "...."), worker("snug", ".b.b"), worker("tight", ".")]
    assert starts([job("1", 2), job("2", 4), job("3")], workers) == {
        "1": ("snug", [0, 2]),
        "2": ("roomy", [0, 1, 2, 3]),
        "3": ("tight", [0]),
    }


def test_all_takes_the_largest_worker_that_is_wholly_free():
    workers = [worker("busy", "b......."), worker("small", ".."), worker("large", "...")]
    assert starts([job("1", "all")], workers) == {"1": ("large", [0, 1, 2])}


def test_device_ids_are_given_exactly_and_in_their_order():
    jobs = [job("1", 2, device_ids=(2, 0)), job("2", 2, device_ids=(0, 1))]
    workers = [worker("short", "."), worker("w", "....")]
    assert starts(jobs, workers) == {"1": ("w", [2, 0])}
    assert plan(jobs, workers).reasons == {"2": "Waiting for device_ids 0, 1 of w to be free."}


def test_auto_waits_for_a_gpu_unless_told_otherwise():
    jobs = [job("1"), job("2", accelerator="cpu"), job("3", workers=("slow",))]
    workers = [worker("fast", "b", "cuda"), worker("slow", "...")]
    assert starts(jobs, workers) == {"2": ("slow", [0]), "3": ("slow", [1])}


def test_a_blocked_job_keeps_the_worker_nearest_to_fitting_and_leaves_the_others():
    jobs = [job("1", 3), job("2", 3), job("3"), job("4")]
    workers = [worker("far", "bb."), worker("near", "b..")]
    assert starts(jobs, workers) == {"3": ("far", [2])}
    assert plan(jobs, workers).reasons == {
        "1": "Waiting for 3 free devices: near has 2 of 3 free.",
        "2": BEHIND,
        "4": BEHIND,
    }


def test_a_job_blocked_on_gpus_does_not_use_up_the_reservation_of_one_on_cpus():
    jobs = [job("1"), job("2", 2, accelerator="cpu"), job("3", accelerator="cpu")]
    assert starts(jobs, [worker("fast", "b", "cuda"), worker("slow", "b.")]) == {}


@pytest.mark.parametrize(
    ("unfit", "reason"),
    [
        (job("1", 3), "parallel.devices needs 3 CPU slots, and the largest has 2"),
        (job("1", device_ids=(2,)), "parallel.device_ids needs 3 CPU slots"),
        (job("1", accelerator="cuda"), "No online worker has GPUs"),
        (job("1", workers=("gpu-2",)), "No worker named 'gpu-2' is online. Did you mean 'gpu-1'?"),
    ],
)
def test_a_job_that_no_worker_could_fit_says_so_and_reserves_nothing(unfit, reason):
    decided = plan([unfit, job("2", 2)], [worker("gpu-1", "..")])
    assert [start.job_id for start in decided.starts] == ["2"]
    assert reason in decided.reasons["1"]
