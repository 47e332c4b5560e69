"""Requests over 32 connections, beside bare FastAPI + SQLModel routes on a copy of the same table,
with the same server and durability. Reads go round 1,000 jobs of 10 epochs. The bare read returns
the row; the bare insert checks nothing, stores one row and commits. Our submit also checks and
completes the spec, stores an event, plans the queue, logs, and finds the job's queue position.
The bare read is measured twice: as the usual `def`, which FastAPI runs in a thread, and as an
`async def`, which like ours stays on the event loop.
"""

import itertools
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import psutil
import uvloop

from benchmarks import history, wire
from benchmarks.harness import ROOT, Bench, cpu_seconds, import_path, judge, ratios, show
from tests.support.cluster import TINY_JOB, Cluster, Program
from tests.support.fake_worker import FakeWorker

TRIALS = 5
CONNECTIONS = 32
READ_TARGET = 1.5
SUBMIT_TARGET = 0.8
OURS, BARE = "Trainport", "bare route"


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process


@dataclass(frozen=True)
class Trial:
    per_second: float
    cpu_ms: float


class BareApi(Program):
    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "benchmarks.peers.bare_api"]


def run(bench: Bench) -> None:
    with bench.service() as cluster:
        worker = FakeWorker(cluster.url)
        with worker.http:
            assignment = history.train(cluster, worker, epochs=10)
            worker.exit(assignment)
            worker.sync(leaving=True)
        job_ids = history.copy_job(cluster, assignment.job_id, range(1000))
        reads = [wire.request("GET", f"/v1/jobs/{job_id}") for job_id in job_ids]
        async_reads = [wire.request("GET", f"/async/v1/jobs/{job_id}") for job_id in job_ids]
        submits = [wire.request("POST", "/v1/jobs", TINY_JOB)]
        with _bare_server(cluster) as bare:
            ours = Server(cluster.url, psutil.Process(cluster.service.process.pid))
            sides = {OURS: (ours, reads), BARE: (bare, reads), "async route": (bare, async_reads)}
            _compare(bench, "status reads", sides, bench.size(2500, 100), READ_TARGET)
            sides = {OURS: (ours, submits), BARE: (bare, submits)}
            _compare(bench, "durable submits", sides, bench.size(1000, 50), SUBMIT_TARGET)


@contextmanager
def _bare_server(cluster: Cluster) -> Iterator[Server]:
    folder = cluster.folder / "bare"
    folder.mkdir()
    with closing(sqlite3.connect(cluster.data_dir / "service.db")) as database:
        database.execute("VACUUM INTO ?", [str(folder / "service.db")])
    settings, env = {"data_dir": folder}, {"PYTHONPATH": import_path(ROOT)}
    program = BareApi("bare route", folder / "log", settings, env)
    try:
        url = program.wait_for_output(r"listening on (\S+)\n")[1]
        yield Server(url, psutil.Process(program.process.pid))
    finally:
        program.stop()


def _compare(
    bench: Bench,
    what: str,
    sides: dict[str, tuple[Server, list[bytes]]],
    count: int,
    target: float,
) -> None:
    for server, messages in sides.values():
        _measure(server, messages, CONNECTIONS)
    trials = bench.interleave(
        {side: partial(_measure, *load, count) for side, load in sides.items()}
    )
    rates = {side: [trial.per_second for trial in trials[side]] for side in trials}
    for side in trials:
        show(f"{what}, {side}", rates[side], "a second", digits=0)
        show("  the server's CPU time for each", [trial.cpu_ms for trial in trials[side]], "ms")
    ours = rates.pop(OURS)
    ratio = {
        side: show(f"against the {side}", ratios(ours, rates[side]), "times") for side in rates
    }
    judge(f"{target} times the bare route", met=ratio[BARE] >= target)


def _measure(server: Server, messages: list[bytes], count: int) -> Trial:
    before = cpu_seconds([server.process])
    batch = itertools.islice(itertools.cycle(messages), count)
    seconds = uvloop.run(wire.flood(server.url, batch, CONNECTIONS))
    return Trial(count / seconds, 1000 * (cpu_seconds([server.process]) - before) / count)
