"""What holds of every plan, on random clusters and queues."""

import random
from collections import Counter
from dataclasses import replace

from trainport_service.scheduler import plan
from trainport_service.scheduling.model import Demand, KnownWorker, RunningJob, WaitingJob

OWNERS = ["ann", "bob", "root"]


def urgency_for(draw, owner):
    return draw.randint(0, 3) if owner == "root" else 0


def random_workers(draw):
    running = [
        RunningJob(f"r{number}", owner, 0, urgency_for(draw, owner), draw.random() < 0.1)
        for number, owner in enumerate(draw.choices(OWNERS, k=10))
    ]
    return [
        KnownWorker(
            name,
            name,
            draw.choice(["cuda", "cuda", "cuda", "cpu"]),
            draw.choices([*running, *[None] * 4], k=draw.randint(1, 5)),
            status=draw.choice(["online"] * 5 + ["draining"]),
            versions=draw.choice("1112"),
        )
        for name in "uvwxyz"[: draw.randint(1, 6)]
    ]


def random_job(draw, number):
    nodes = draw.choice([1, 1, 2, 3])
    devices = draw.randint(nodes, 3 * nodes)
    demand = draw.choice(
        [
            Demand(devices, nodes=nodes),
            Demand(devices, nodes=nodes, min_devices=draw.randint(1, devices)),
            Demand("all", nodes=nodes),
            Demand(2, device_ids=(2, 0)),
        ]
    )
    owner = draw.choice(OWNERS)
    urgency = urgency_for(draw, owner)
    reserving, may_borrow = draw.random() < 0.1, demand.may_borrow and draw.random() < 0.7
    return WaitingJob(str(number), owner, urgency, demand, urgency, reserving, may_borrow)


def situations():
    for seed in range(1500):
        draw = random.Random(seed)
        quotas = {owner: draw.randint(1, 12) for owner in OWNERS if draw.random() < 0.3}
        yield [random_job(draw, n) for n in range(draw.randint(1, 6))], random_workers(draw), quotas


def test_every_start_is_whole_on_free_devices_of_like_workers_and_within_its_quota():
    for jobs, workers, quotas in situations():
        decided, by_id = plan(jobs, workers, quotas), {worker.id: worker for worker in workers}
        started = [start.job_id for start in decided.starts]
        assert sorted([*started, *decided.reasons]) == [job.id for job in jobs]
        held = Counter(job.owner for worker in workers for job in worker.holders if job)
        given = []
        for start in decided.starts:
            job, team = jobs[int(start.job_id)], [by_id[key] for key in start.shares]
            devices = [(key, index) for key, share in start.shares.items() for index in share]
            assert all(start.shares.values())
            assert {(w.status, w.accelerator, w.versions) for w in team} == {
                ("online", team[0].accelerator, team[0].versions)
            }
            if job.demand.min_devices:
                assert job.demand.min_devices <= len(devices) <= job.demand.devices
                assert len(team) <= job.demand.nodes
            else:
                assert len(team) == job.demand.nodes
                assert job.demand.devices in ("all", len(devices))
            held[job.owner] += len(devices)
            assert held[job.owner] <= quotas.get(job.owner, 1000)
            given += devices
        assert len(given) == len(set(given))
        assert not any(by_id[key].holders[index] for key, index in given)


def with_holders(workers, change):
    return [replace(w, holders=[job and change(job) for job in w.holders]) for w in workers]


def test_one_round_of_preemption_is_enough_for_the_job_that_asked():
    rounds = 0
    for (job, *_), workers, quotas in situations():
        if victims := plan([job], workers, quotas).preempt:
            rounds += 1
            stopping = with_holders(
                workers,
                lambda each, ids=victims: replace(each, stopping=each.stopping or each.id in ids),
            )
            assert plan([job], stopping, quotas).preempt == {}
            stopped = with_holders(stopping, lambda each: None if each.stopping else each)
            assert plan([job], stopped, quotas).starts
            holders = [each for worker in workers for each in worker.holders if each]
            assert all(each.urgency < job.urgency for each in holders if each.id in victims)
    assert rounds > 50


def test_borrowers_change_no_other_start_and_give_way_once_their_lender_can_start():
    lent = recalled = 0
    for jobs, workers, quotas in situations():
        decided = plan(jobs, workers, quotas)
        without = plan([replace(job, may_borrow=False) for job in jobs], workers, quotas)
        in_turn = decided.starts[: len(without.starts)]
        assert [replace(start, lender=None) for start in in_turn] == without.starts
        assert (decided.reserving, decided.preempt) == (without.reserving, without.preempt)
        for start in decided.starts[len(without.starts) :]:
            lent += 1
            lender = replace(jobs[int(start.lender)], reserving=True)
            assert lender.id in decided.reserving
            borrower = RunningJob(start.job_id, "other", lender=lender.id)
            later = [
                replace(
                    w,
                    holders=[
                        borrower if index in start.shares.get(w.id, ()) else None
                        for index in range(len(w.holders))
                    ],
                )
                for w in workers
            ]
            then = plan([lender], later)
            assert then.starts or then.preempt == {borrower.id: lender.id}
            recalled += bool(then.preempt)
    assert lent > recalled > 10
