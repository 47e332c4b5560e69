"""50 simulated workers hold a job each, renew leases of 5 s, and report an epoch a second, while
1,000 streams are open: 20 on each job, and then all on one. The delay runs from just before a
worker sends an epoch until a reader has it. One process plays all the workers and readers, on the
service's cores, and its own lag counts: that is how late it runs a timer that is due every 5 ms.
With --against, that checkout's service takes turns with this one's.
"""

import asyncio
import json
import random
import re
import resource
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import psutil
import uvloop

from benchmarks import wire
from benchmarks.harness import OURS, THEIRS, Bench, CannotRun, cpu_seconds, judge, ratios, show
from tests.support.cluster import TINY_JOB, Cluster
from tests.support.fake_worker import epoch, offer

TRIALS = 3
TARGET_MS = 100
TARGET_TIMES = 3
"""Sooner than in release 0.1.0, which does instead."""
_TICK_SECONDS = 0.005
LEASE_SECONDS = 5
_EPOCH = re.compile(rb'"epoch": ?(\d+), ?"loss"')


@dataclass
class Worker:
    offer: dict
    assignment_id: str
    job_id: str
    sent_at: dict[int, float] = field(default_factory=dict)

    def sync(self, **fields: object) -> bytes:
        """It names no protocol, so that every release takes it for its own."""
        return wire.request("POST", "/v1/workers/sync", {"worker": self.offer} | fields)


@dataclass(frozen=True)
class Trial:
    delays_ms: list[float]
    lapses: int
    cpu_percent: float
    own_lags_ms: list[float]


def run(bench: Bench) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    workers, readers, epochs = bench.size((50, 1000, 5), (3, 12, 1))
    with ExitStack() as stack:
        lease_seconds = bench.size(LEASE_SECONDS, 30)
        clusters = {
            side: stack.enter_context(bench.service_of(checkout, lease_seconds=lease_seconds))
            for side, checkout in bench.checkouts.items()
        }
        # Only now, as the service is to see to its own limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

        def trial(cluster: Cluster, watched: int) -> Trial:
            return uvloop.run(_trial(cluster, workers, watched, readers, epochs))

        for where, watched in {"spread over the jobs": workers, "on one job": 1}.items():
            print(f"  {readers:,} streams {where}")
            sides = {side: partial(trial, cluster, watched) for side, cluster in clusters.items()}
            _judge(bench.interleave(sides))


def _judge(trials: dict[str, list[Trial]]) -> None:
    tails = {}
    for side, results in trials.items():
        delays = [result.delays_ms for result in results]
        tails[side] = list(map(_p99, delays))
        print(f"    {side}")
        show("    typical delay", [statistics.median(each) for each in delays], "ms", digits=1)
        show("    delay at p99", tails[side], "ms", digits=1)
        show("    the generator's lag at p99", [_p99(r.own_lags_ms) for r in results], "ms", 1)
        show("    the service's CPU", [result.cpu_percent for result in results], "%", digits=0)
    judge(f"{TARGET_MS} ms at p99", met=statistics.median(tails[OURS]) <= TARGET_MS)
    if THEIRS in tails:
        sooner = show(f"  against {THEIRS}", ratios(tails[THEIRS], tails[OURS]), "times")
        judge(f"or else {TARGET_TIMES} times as soon as {THEIRS}", met=sooner >= TARGET_TIMES)
    judge("no lease lapses", met=not any(result.lapses for result in trials[OURS]))


def _p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


async def _trial(cluster: Cluster, count: int, watched: int, readers: int, epochs: int) -> Trial:
    url, service = cluster.url, [psutil.Process(cluster.service.process.pid)]
    workers, leases = [], []
    for number in range(count):
        workers.append(await _enlist(url, f"worker-{number}"))
        leases.append(asyncio.create_task(_keep_lease(url, workers[-1])))
    streams = []
    for number in range(readers):
        is_open = asyncio.Event()
        streams.append(asyncio.create_task(_read(url, workers[number % watched], is_open)))
        await asyncio.wait_for(is_open.wait(), 30)
    began, before = time.perf_counter(), cpu_seconds(service)
    lags: list[float] = []
    ticking = asyncio.create_task(_tick(lags))
    await asyncio.gather(*(_report(url, worker, epochs) for worker in workers))
    cpu_percent = 100 * (cpu_seconds(service) - before) / (time.perf_counter() - began)
    await asyncio.sleep(0.2)  # The last epoch is not to compete with the jobs' ends.
    ticking.cancel()
    lapses = sum(lease.done() for lease in leases)
    async with wire.connect(url) as connection:
        for worker, lease in zip(workers, leases, strict=True):
            lease.cancel()
            await connection.call(wire.request("POST", f"/v1/jobs/{worker.job_id}/cancel"))
            await connection.call(worker.sync(leaving=True))
    delays = [delay for stream in await asyncio.gather(*streams) for delay in stream]
    if len(delays) != readers * epochs and not lapses:
        raise CannotRun(f"the readers got {len(delays):,} epochs of {readers * epochs:,}")
    return Trial(delays, lapses, cpu_percent, lags)


async def _tick(lags_ms: list[float]) -> None:
    while True:
        due = time.perf_counter() + _TICK_SECONDS
        await asyncio.sleep(_TICK_SECONDS)
        lags_ms.append(1000 * max(0, time.perf_counter() - due))


async def _enlist(url: str, name: str) -> Worker:
    worker = Worker(offer(name, devices=1), "", "")
    async with wire.connect(url) as connection:
        await connection.call(wire.request("POST", "/v1/jobs", TINY_JOB))
        (assignment,) = json.loads(await connection.call(worker.sync()))["run"]
    return Worker(worker.offer, assignment["id"], assignment["job_id"])


async def _keep_lease(url: str, worker: Worker) -> None:
    """Returns only if the service takes the job away."""
    message = worker.sync(running=[worker.assignment_id], wait_seconds=60)
    async with wire.connect(url) as connection:
        while not json.loads(await connection.call(message))["kill"]:
            pass


async def _report(url: str, worker: Worker, epochs: int) -> None:
    path = f"/v1/workers/assignments/{worker.assignment_id}/reports"
    async with wire.connect(url) as connection:
        for number in range(1, epochs + 1):
            await asyncio.sleep(1 if number > 1 else random.random())
            message = wire.request("POST", path, {"first": number - 1, "reports": [epoch(number)]})
            worker.sent_at[number] = time.perf_counter()
            try:
                await connection.call(message)
            except CannotRun as refusal:
                if "assignment_ended" not in str(refusal):  # That is a lapse, and is counted.
                    raise


async def _read(url: str, worker: Worker, is_open: asyncio.Event) -> list[float]:
    delays = []
    async with wire.connect(url) as stream:
        async for chunk in stream.chunks(wire.request("GET", f"/v1/jobs/{worker.job_id}/stream")):
            is_open.set()
            now = time.perf_counter()
            delays += [1000 * (now - worker.sent_at[int(n)]) for n in _EPOCH.findall(chunk)]
    return delays
