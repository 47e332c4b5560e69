"""The rules of `plan`."""

from dataclasses import replace

import pytest

from benchmarks.simulation import OWNERS, Submission, fair_share, simulate
from trainport_service.scheduler import BEHIND, plan
from trainport_service.scheduling.model import Demand, KnownWorker, RunningJob, WaitingJob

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


def test_a_job_whose_worker_is_only_away_is_not_offered_another_name():
    workers = [worker("gpu-1", ".."), worker("gpu-2", "..", status="draining")]
    reason = plan([job("1", workers=("gpu-2",))], workers).reasons["1"]
    assert reason.endswith("undrain one. It would fit with gpu-2 (draining).")
    assert "gpu-1" not in reason


def test_a_users_priority_orders_their_own_jobs_and_preempts_nothing():
    jobs = [job("1"), job("2", owner="bob"), job("3", priority=9)]
    assert list(starts(jobs, [worker("w", "a...")])) == ["2", "3", "1"]
    assert plan(jobs, [worker("w", "b")]).preempt == {}


def test_a_job_that_has_begun_to_gather_devices_keeps_them_against_all_but_the_urgent():
    workers, wide = [worker("w", "a..")], job("1", 3, reserving=True)
    assert plan([job("1", 3)], workers).reserving == {"1"}
    assert list(starts([job("1", 3), job("2", owner="bob")], workers)) == ["2"]
    assert list(starts([wide, job("2", owner="bob"), urgent("3")], workers)) == ["3"]


def test_each_owners_first_blocked_job_gathers_devices():
    workers = [worker(name, "a.") for name in "xyz"]
    jobs = [job("1", 2), job("2", 2), job("3", 2, "bob")]
    assert plan(jobs, workers).reserving == {"1", "3"}


def test_a_job_at_its_quota_says_so_holds_back_its_owners_and_reserves_nothing():
    jobs = [job("1", 9), job("2", 2), job("3"), job("4", 2, "bob")]
    decided = plan(jobs, [worker("w", "aabbb...."), worker("x", "b")], {"ann": 3})
    assert ([start.job_id for start in decided.starts], decided.reserving) == (["4"], set())
    assert "needs 9 devices, and its owner's quota is 3" in decided.reasons["1"]
    assert "quota of 3 devices: 2 in use" in decided.reasons["2"]
    assert decided.reasons["3"] == decided.reasons["2"]


def test_all_stops_at_the_quota():
    assert starts([job("1", "all")], [worker("w", "....")], {"ann": 2}) == {"1": ("w", [0, 1])}


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        (2, ("x", [1], "y", [0])),
        (5, ("y", [0, 1], "z", [0, 1, 2])),
        ("all", ("y", [0, 1], "z", [0, 1, 2, 3])),
    ],
)
def test_nodes_get_shares_as_even_as_their_free_devices_allow(devices, expected):
    workers = [worker("x", "b."), worker("y", ".."), worker("z", "....")]
    assert starts([job("1", devices, nodes=2)], workers) == {"1": expected}


def test_a_job_on_several_workers_starts_on_all_or_none_and_keeps_only_what_it_needs():
    jobs, workers = [job("1", 3, nodes=2), job("2")], [worker("x", "...."), worker("y", "bb")]
    assert starts(jobs, workers) == {"2": ("x", [2])}
    assert "3 free devices on 2 workers: it has 2 on x, y" in plan(jobs, workers).reasons["1"]


def test_workers_of_other_versions_or_kinds_are_not_put_together():
    old, new = worker("x", "..", versions="torch 1"), worker("y", "..", versions="torch 2")
    spread = [job("1", 2, nodes=2)]
    assert "x has torch 1; y has torch 2" in plan(spread, [old, new]).reasons["1"]
    assert "needs 2 workers with GPUs" in plan(spread, [old, worker("g", ".", "cuda")]).reasons["1"]
    assert starts(spread, [old, new, worker("z", ".", versions="torch 2")]) == {
        "1": ("y", [0], "z", [0])
    }


@pytest.mark.parametrize(
    ("left", "expected"),
    [
        (["..", "..."], ("0", [0, 1], "1", [0, 1])),
        (["...", "b"], ("0", [0, 1, 2])),
        (["b.", "."], ("0", [1], "1", [0])),
        (["b."], None),
    ],
)
def test_a_job_that_may_shrink_takes_as_much_as_is_free(left, expected):
    workers = [worker(str(name), devices) for name, devices in enumerate(left)]
    assert starts([job("1", 4, nodes=2, min_devices=2)], workers).get("1") == expected


@pytest.mark.parametrize(
    ("need", "offer", "reason"),
    [
        ({"runs_code": True}, {"allows_code": True}, "--allow-code"),
        ({"extra": "huggingface"}, {"extras": ["huggingface"]}, "trainport[huggingface]"),
        ({"bf16": True}, {}, "computes in bf16"),
    ],
)
def test_a_job_goes_only_where_its_code_libraries_and_precision_can_run(need, offer, reason):
    jobs, plain = [job("1", **need)], worker("plain", ".", "cuda")
    assert reason in plan(jobs, [plain]).reasons["1"]
    assert starts(jobs, [plain, worker("able", "..", **offer)]) == {"1": ("able", [0])}


@pytest.mark.parametrize("status", ["offline", "draining"])
def test_a_job_says_whether_a_worker_that_is_away_could_fit_it(status):
    workers = [worker("small", "."), worker("big", "..", status=status)]
    reasons = plan([job("1", 2), job("2", 3)], workers).reasons
    assert reasons["1"].endswith(f"It would fit with big ({status}).")
    assert reasons["2"].endswith("No known worker, online or not, could run it.")


@pytest.mark.parametrize(
    ("asker", "held", "victims"),
    [
        (urgent("1", 2), ["abcc"], "c"),
        (urgent("1", 1), ["aab", "ccc"], "b"),
        (urgent("1", 3), ["aa.b", "cccc"], "a"),
        (urgent("1", 2, priority=9), ["UU", "ab"], "ab"),
        (urgent("1", device_ids=(0,)), ["aab"], "a"),
        (urgent("1", 2, nodes=2), ["..", "aa", "UU"], "a"),
        (urgent("1", 4, nodes=2), ["aa", "aa", "UU"], "a"),
        (urgent("1", "all", nodes=2), ["ab", "Uc", "d."], "abd"),
        (urgent("1", 2), ["as."], ""),
        (urgent("1", 3), ["aUb"], ""),
    ],
)
def test_an_urgent_job_stops_the_fewest_and_cheapest_and_only_if_that_is_enough(
    asker, held, victims
):
    workers = [worker(str(name), devices) for name, devices in enumerate(held)]
    assert plan([asker], workers).preempt == dict.fromkeys(victims, "1")


def test_two_urgent_jobs_share_a_victim_and_nobody_else_gets_what_they_count_on():
    decided = plan([urgent("2", 2), urgent("3", 2), job("1")], [worker("w", "aaa.bbbb")])
    assert (decided.preempt, decided.starts) == ({"a": "2"}, [])


def test_urgent_jobs_preempt_within_their_quota():
    decided = plan([urgent("1"), urgent("2")], [worker("w", "ab")], {"root": 1})
    assert list(decided.preempt.values()) == ["1"]


@pytest.mark.parametrize("may_borrow", [False, True])
def test_no_wide_job_starves_in_an_endless_stream_of_narrow_ones(may_borrow):
    shapes = [Demand(8), Demand(16, nodes=2)]
    submissions = [
        Submission(number * 5, 100 + number % 97, job(f"{number:04}", owner=OWNERS[number % 2]))
        for number in range(800)
    ]
    submissions = [replace(s, job=replace(s.job, may_borrow=may_borrow)) for s in submissions]
    for place, demand in enumerate(shapes, 100):
        narrow = submissions[place]
        submissions[place] = replace(narrow, job=replace(narrow.job, demand=demand))
    assert 0 < simulate(submissions, 3, fair_share).passed_over < 600


def test_a_withdrawn_device_is_neither_given_out_nor_cleared():
    broken = {0: "device_unusable"}
    assert starts([job("1", "all")], [worker("w", "...", withdrawn=broken)]) == {"1": ("w", [1, 2])}
    assert starts([job("1", alone=True)], [worker("w", "..", withdrawn=broken)]) == {
        "1": ("w", [1])
    }
    assert plan([urgent("1")], [worker("w", "ab", withdrawn=broken)]).preempt == {"b": "1"}
    for wanting_it in (job("1", 3), job("1", device_ids=(0,))):
        reasons = plan([wanting_it], [worker("w", "...", withdrawn=broken)]).reasons
        assert reasons["1"].startswith("Waiting for w (device_unusable: cpu:0) to recover")


def test_auto_takes_cpu_slots_rather_than_wait_for_gpus_that_are_all_withdrawn():
    workers = [worker("gpu", ".", "cuda", withdrawn={0: "disk_full"}), worker("cpu", ".")]
    assert starts([job("1")], workers) == {"1": ("cpu", [0])}
    assert "gpu (disk_full)" in plan([job("1", accelerator="cuda")], workers).reasons["1"]


def test_a_worker_whose_disk_was_too_small_is_the_last_resort():
    avoiding = [job("1", avoid=("small",))]
    assert starts(avoiding, [worker("small", "."), worker("large", "a")]) == {}
    assert starts(avoiding, [worker("small", ".")]) == {"1": ("small", [0])}


def test_a_job_gets_one_mig_slice_and_never_several():
    sliced = [worker("w", "...", "cuda", is_sliced=True)]
    assert starts([job("1", "all"), job("2")], sliced) == {"1": ("w", [0]), "2": ("w", [1])}
    assert "cannot span MIG slices" in plan([job("1", 2)], sliced).reasons["1"]


def borrower(name, devices=1, owner="bob"):
    return replace(job(name, devices, owner), may_borrow=True)


def lenders(jobs, workers, quotas=None):
    return {start.job_id: start.lender for start in plan(jobs, workers, quotas).starts}


def holding(name, *holders):
    return KnownWorker(name, name, "cpu", holders)


def test_kept_devices_are_lent_in_turn_and_within_quotas():
    wide, workers = job("1", 4, reserving=True), [worker("w", "U...")]
    waiting = [job("2", owner="eve"), borrower("3"), borrower("4"), borrower("5", 2, "eve")]
    assert lenders([wide, *waiting], workers) == {"3": "1", "5": "1"}
    assert lenders([wide, *waiting[:3]], workers, {"bob": 1}) == {"3": "1"}
    for lends_nothing in (urgent("1", 4), job("1", 4, reserving=True, alone=True)):
        assert lenders([lends_nothing, *waiting], workers) == {}


def test_a_lender_stops_only_the_borrowers_in_its_way_and_only_to_start():
    first, second = (RunningJob(name, "bob", lender="1") for name in "23")
    wide = job("1", 2, reserving=True)
    assert plan([wide], [holding("w", first, RUNNING["a"])]).preempt == {}
    assert plan([wide], [holding("w", first, second, None)]).preempt == {"3": "1"}
    stopping = holding("w", first, replace(second, stopping=True), None)
    decided = plan([wide, borrower("4")], [stopping])
    assert (decided.preempt, decided.starts) == ({}, [])
    assert plan([job("0", 2, "eve")], [holding("w", first, second, None)]).preempt == {}


def test_a_job_that_passes_its_owners_wide_one_gives_way_where_that_fills_a_gap():
    jobs = [job("1", 3, reserving=True), borrower("3", owner="ann"), borrower("4")]
    assert lenders(jobs, [worker("v", "b.."), worker("w", "b..")]) == {"3": "1", "4": None}
    passer = RunningJob("3", "ann", lender="1")
    assert plan([job("2", 2)], [holding("w", passer, None)]).preempt == {"3": "2"}
    assert plan([job("2", 2)], [holding("w", passer, passer)]).preempt == {}
    assert plan([job("4", 2)], [holding("w", passer, None)]).preempt == {}


def test_a_worker_that_sends_results_is_not_idle_enough_for_a_timed_job():
    storing = [worker("w", "..", is_storing=True)]
    assert list(starts([job("1")], storing)) == ["1"]
    assert "to be idle" in plan([job("1", alone=True)], storing).reasons["1"]
