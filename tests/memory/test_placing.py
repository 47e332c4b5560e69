"""The plan on cards of mixed sizes, and the choices and advice that are made without torch."""

import random
from dataclasses import replace

import pytest

from tests.service.test_plan_properties import situations
from tests.service.test_scheduler import job, starts, urgent, worker
from trainport.defaults import resolve
from trainport.memory import Activations, MemoryProfile, Setup, estimate
from trainport.memory_choices import Room, advice, choose, most_frugal
from trainport.spec import JobSpec
from trainport_service.scheduler import ESTIMATING, plan
from trainport_service.scheduling.lanes import need_of
from trainport_service.scheduling.model import MemoryNeed

GB = 10**9


def cards(name, sizes, devices=None, **fields):
    memory = [size * GB for size in sizes]
    return worker(name, devices or "." * len(sizes), "cuda", memory=memory, **fields)


def need(least, as_asked=None, *, shared=0, on="cuda"):
    return MemoryNeed(on, (least + shared) * GB, least * GB, shared * GB, (as_asked or least) * GB)


def test_a_job_takes_the_smallest_card_that_it_fits_as_it_is():
    workers = [cards("mixed", [80, 12, 24]), cards("other", [48])]
    for wanted, place in [(5, 1), (15, 2), (60, 0)]:
        assert starts([job("1", memory=need(1, wanted))], workers) == {"1": ("mixed", [place])}
    assert starts([job("1", memory=need(1, 30))], workers) == {"1": ("other", [0])}


def test_it_starts_on_a_smaller_card_if_it_can_save_enough_and_waits_if_it_cannot():
    workers = [cards("w", [12, 24, 80], "..b")]
    assert starts([job("1", memory=need(5, 60))], workers) == {"1": ("w", [1])}
    decided = plan([job("1", memory=need(30)), job("2")], workers)
    assert [start.job_id for start in decided.starts] == ["2"]
    assert "w has 0 of 1 free" in decided.reasons["1"]


def test_all_means_all_the_cards_that_can_take_their_part():
    workers = [cards("w", [80, 8, 80, 24])]
    assert starts([job("1", "all", memory=need(2, shared=60))], workers) == {"1": ("w", [0, 2, 3])}
    assert starts([job("1", "all", memory=need(2, shared=90))], workers) == {"1": ("w", [0, 2])}


def test_cpu_slots_share_their_machines_memory():
    workers = [worker("w", "....", memory=[32 * GB] * 4)]
    assert starts([job("1", "all", memory=need(10, on="cpu"))], workers) == {"1": ("w", [0, 1, 2])}
    assert "over 10.0 GB" in plan([job("1", 4, memory=need(10, on="cpu"))], workers).reasons["1"]
    assert starts([job("1", 4, memory=need(10, on="cuda"))], workers)


def test_a_sharded_job_shrinks_only_as_far_as_it_fits():
    sharded = job("1", 4, min_devices=1, memory=need(2, shared=60))
    assert starts([sharded], [cards("w", [24] * 4, "..bb")]) == {}
    assert starts([sharded], [cards("w", [24] * 4, "...b")]) == {"1": ("w", [0, 1, 2])}


def test_an_urgent_job_preempts_on_a_card_that_it_fits():
    decided = plan([urgent("1", memory=need(30))], [cards("w", [12, 80, 12], "ab.")])
    assert (decided.starts, decided.preempt) == ([], {"b": "1"})


def test_only_a_job_that_might_not_fit_waits_for_its_estimate_and_it_keeps_its_turn():
    workers = [cards("w", [24], estimates=True)]
    assert starts([job("1", guessed_bytes=4 * GB)], workers)
    decided = plan([job("1", guessed_bytes=16 * GB), job("2")], workers)
    assert (decided.starts, decided.reasons["1"]) == ([], ESTIMATING)


def test_no_plan_gives_a_job_a_card_that_is_too_small():
    draw, started = random.Random(0), 0
    for jobs, workers, quotas in situations():
        sized = {
            each.id: replace(each, memory=[draw.choice([12, 24, 80]) * GB for _ in each.holders])
            for each in workers
        }
        needs = [need(draw.randint(1, 20), 25, shared=draw.choice([0, 40])) for _ in jobs]
        jobs = [
            replace(each, demand=replace(each.demand, memory=memory))
            for each, memory in zip(jobs, needs, strict=True)
        ]
        decided = plan(jobs, list(sized.values()), quotas)
        given = [
            (key, i) for each in decided.starts for key in each.shares for i in each.shares[key]
        ]
        assert len(given) == len(set(given))
        for start in decided.starts:
            demand = jobs[int(start.job_id)].demand
            sizes = [sized[key].memory[i] for key, share in start.shares.items() for i in share]
            if sized[next(iter(start.shares))].accelerator == "cuda":
                started += 1
                count = len(sizes) if demand.devices != "all" else 1000
                assert min(sizes) >= demand.memory.at_least(count)
    assert started > 200


def profile_of(billions, gigabytes_a_row):
    sizes = {"training": 1, "checkpointed": 0.1, "validating": 0.02}
    count = int(billions * 1e9)
    return MemoryProfile(
        accelerator="cuda",
        in_16_bits=False,
        trained=count,
        largest_tensor=count // 100,
        largest_block=count // 32,
        linear=count * 9 // 10,
        adapter=count // 200,
        activations=[
            Activations(rows=1, **{k: int(v * gigabytes_a_row * GB) for k, v in sizes.items()})
        ],
    )


def spec_of(**fields):
    asked = {"model": "mlp", "dataset": "synthetic", "batch_size": 32, "precision": "fp32"}
    return resolve(JobSpec(**asked | fields), drawn_seed=0)


@pytest.mark.parametrize(
    ("billions", "a_row", "fields", "chosen"),
    [
        (0.1, 1, {}, ("ddp", 8, False)),
        (0.1, 4, {}, ("ddp", 4, False)),
        (2, 1, {}, ("fsdp", 8, False)),
        (0.1, 30, {}, ("ddp", 4, True)),
        (0.1, 30, {"activation_checkpointing": False}, ("fsdp", 1, False)),
        (0.1, 4, {"micro_batch_size": 8}, ("ddp", 8, True)),
        (2, 1, {"parallel": {"strategy": "ddp", "devices": 4}}, ("ddp", 1, True)),
    ],
)
def test_only_what_the_spec_leaves_open_is_chosen(billions, a_row, fields, chosen):
    spec, profile = spec_of(**{"parallel": {"devices": 4}} | fields), profile_of(billions, a_row)
    setup = choose(spec, profile, Room(4, 24 * GB), may_cut="micro_batch_size" not in fields)
    assert (setup.strategy, setup.micro_batch_size, setup.activation_checkpointing) == chosen


def test_advice_names_changes_that_fit_and_none_to_spare():
    said = advice(spec_of(), profile_of(3, 1), Room(1, 24 * GB, most_devices=4))
    assert [each.partition(" (")[0] for each in said] == [
        "Set parallel.strategy to fsdp and parallel.devices to 4",
        "Set model.lora to true and micro_batch_size to 8",
    ]


@pytest.mark.parametrize("strategy", ["auto", "dp", "ddp", "fsdp"])
def test_what_a_job_is_refused_by_lies_below_every_estimate_of_it(strategy):
    for billions, a_row, devices in [(0.01, 5, 1), (1, 0.1, 2), (8, 10, 8), (70, 70, 64)]:
        spec = spec_of(parallel={"strategy": strategy, "devices": devices})
        profile = profile_of(billions, a_row)
        setups = most_frugal(spec, profile, devices), Setup.of(spec, profile, devices)
        least = need_of(spec, profile).at_least(devices)
        assert 0 < least <= 0.95 * min(estimate(profile, each).peak for each in setups)
