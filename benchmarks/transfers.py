"""One checkpoint from a worker's own client to the service and back, over loopback: to the
service's disk, and to SeaweedFS if that is installed. The time to send includes the sync to disk.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import Coroutine
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import Bench, WrongResult, cpu_seconds, show
from tests.support.cluster import TINY_JOB, Cluster
from tests.support.fake_worker import FakeWorker
from tests.support.seaweed import Seaweed, find_program
from trainport_worker.agent.client import ServiceClient

TRIALS = 3
MEGABYTES = 1600
"""A checkpoint of 100M parameters with AdamW and the best weights."""


@dataclass(frozen=True)
class Trial:
    send_seconds: float
    fetch_seconds: float
    worker_cpu_seconds: float
    service_cpu_seconds: float


def run(bench: Bench) -> None:
    path, megabytes = bench.folder / "checkpoint", (bench.megabytes or [MEGABYTES])[0]
    with path.open("wb") as file:
        file.writelines(os.urandom(10**6) for _ in range(megabytes))
    with ExitStack() as stack:
        sides = {"disk": partial(_measure, path, None)}
        if find_program():
            sides["bucket"] = partial(_measure, path, stack.enter_context(Seaweed()))
        for place, trials in bench.interleave(sides).items():
            show(f"{megabytes:,} MB to the {place}", [trial.send_seconds for trial in trials], "s")
            show("  and back", [trial.fetch_seconds for trial in trials], "s")
            show("  the worker's CPU", [trial.worker_cpu_seconds for trial in trials], "s")
            show("  the service's CPU", [trial.service_cpu_seconds for trial in trials], "s")


def _measure(path: Path, seaweed: Seaweed | None) -> Trial:
    options = {"env": seaweed.env(), "storage": seaweed.new_place()} if seaweed else {}
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as folder,
        Cluster(folder, lease_seconds=3600, **options) as cluster,
    ):
        return asyncio.run(_there_and_back(cluster, path, Path(folder) / "fetched"))


async def _there_and_back(cluster: Cluster, path: Path, fetched: Path) -> Trial:
    worker, client = FakeWorker(cluster.url), ServiceClient(cluster.url)
    processes = psutil.Process(), psutil.Process(cluster.service.process.pid)
    worker.sync()
    cluster.submit(TINY_JOB)
    assignment = worker.take()
    before = [cpu_seconds([process]) for process in processes]
    url = f"/v1/workers/assignments/{assignment.id}/checkpoint"
    _, send_seconds = await _timed(client.upload(url, path, epoch=0, step=1))
    worker.exit(assignment, "stopped")
    (part,) = worker.take().checkpoints[0].parts
    is_whole, fetch_seconds = await _timed(client.download(part, fetched))
    used = [cpu_seconds([each]) - start for each, start in zip(processes, before, strict=True)]
    await client.close()
    worker.http.close()
    if not is_whole:
        raise WrongResult("the checkpoint came back damaged")
    return Trial(send_seconds, fetch_seconds, *used)


async def _timed(work: Coroutine[Any, Any, Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return await work, time.perf_counter() - began
