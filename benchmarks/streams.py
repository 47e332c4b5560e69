"""50 simulated workers hold a job each, renew leases of 5 s, and report an epoch a second, while
1,000 streams are open: 20 on each job, and then all on one. The delay runs from just before a
worker sends an epoch until a reader has it. One process plays all the workers and readers, on the
service's cores, and its own lag counts.
"""

import asyncio
import json
import random
import re
import resource
import statistics
import time
from dataclasses import dataclass, field

import psutil
import uvloop

from benchmarks import wire
from benchmarks.harness import Bench, CannotRun, cpu_seconds, judge, show
from tests.support.cluster import TINY_JOB, Cluster
from tests.support.fake_worker import epoch, offer

TRIALS = 3
TARGET_MS = 100
LEASE_SECONDS = 5
_EPOCH = re.compile(rb'"epoch": ?(\d+), ?"loss"')


@dataclass
class Worker:
    offer: dict
    assignment_id: str
    job_id: str
    sent_at: dict[int, float] = field(default_factory=dict)

    def sync(self, **fields: object) -> bytes:
        return wire.request("POST", "/v1/workers/sync", {"worker": self.offer} | fields)


@dataclass(frozen=True)
class Trial:
    delays_ms: list[float]
    lapses: int
    cpu_percent: float


def run(bench: Bench) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    workers, readers, epochs = bench.size((50, 1000, 8), (3, 12, 1))
    with bench.service(lease_seconds=bench.size(LEASE_SECONDS, 30)) as cluster:
        # Only now, as the service is to see to its own limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

        def trial(watched: int) -> Trial:
            return uvloop.run(_trial(cluster, workers, watched, readers, epochs))

        trials = bench.interleave(
            {"spread over the jobs": lambda: trial(workers), "on one job": lambda: trial(1)}
        )
    for side, results in trials.items():
        print(f"  {readers:,} streams {side}")
        delays = [result.delays_ms for result in results]
        show("  typical delay", [statistics.median(each) for each in delays], "ms", digits=1)
        tails = [statistics.quantiles(each, n=100, method="inclusive")[-1] for each in delays]
        p99 = show("  delay at p99", tails, "ms", digits=1)
        show("  the service's CPU", [result.cpu_percent for result in results], "%", digits=0)
        judge(f"{TARGET_MS} ms at p99", met=p99 <= TARGET_MS)
        judge("no lease lapses", met=not any(result.lapses for result in results))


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
    await asyncio.gather(*(_report(url, worker, epochs) for worker in workers))
    cpu_percent = 100 * (cpu_seconds(service) - before) / (time.perf_counter() - began)
    await asyncio.sleep(0.2)  # The last epoch is not to compete with the jobs' ends.
    lapses = sum(lease.done() for lease in leases)
    async with wire.connect(url) as connection:
        for worker, lease in zip(workers, leases, strict=True):
            lease.cancel()
            await connection.call(wire.request("POST", f"/v1/jobs/{worker.job_id}/cancel"))
            await connection.call(worker.sync(leaving=True))
    delays = [delay for stream in await asyncio.gather(*streams) for delay in stream]
    if len(delays) != readers * epochs and not lapses:
        raise CannotRun(f"the readers got {len(delays):,} epochs of {readers * epochs:,}")
    return Trial(delays, lapses, cpu_percent)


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
