"""A script's small files from a worker's own client to the service: one by one, and in packs. To
the service's disk, and to SeaweedFS if that is installed.
"""

import asyncio
import os
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, WrongResult, ratios, show
from tests.support.cluster import TINY_JOB, Cluster
from tests.support.fake_worker import FakeWorker
from tests.support.seaweed import Seaweed, find_program
from trainport import Client
from trainport.files import sha256_of
from trainport.script_files import FileSet
from trainport_worker.agent.client import ServiceClient
from trainport_worker.agent.script_files import ScriptFiles

TRIALS = 3
FILE_BYTES = 4096


def run(bench: Bench) -> None:
    paths = [bench.folder / f"{number}.png" for number in range(bench.size(1000, 20))]
    for path in paths:
        path.write_bytes(os.urandom(FILE_BYTES))
    _compare(bench, "disk", paths, None)
    if find_program():
        with Seaweed() as seaweed:
            _compare(bench, "bucket", paths, seaweed)


def _compare(bench: Bench, place: str, paths: list[Path], seaweed: Seaweed | None) -> None:
    options = {"env": seaweed.env(), "storage": seaweed.new_place()} if seaweed else {}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=bench.folder))
        cluster = stack.enter_context(Cluster(folder, lease_seconds=3600, **options))
        worker = FakeWorker(cluster.url)
        stack.callback(worker.close)
        worker.sync()
        measure = partial(_measure, cluster, worker, paths)
        seconds = bench.interleave({packed: partial(measure, packed) for packed in (False, True)})
    show(f"{len(paths):,} files to the {place}, one by one", seconds[False], "s")
    show("  in packs", seconds[True], "s")
    show("  faster by", ratios(seconds[False], seconds[True]), "times", 1)


def _measure(cluster: Cluster, worker: FakeWorker, paths: list[Path], packed: bool) -> float:
    job_id, assignment = cluster.submit(TINY_JOB), worker.take()
    seconds = asyncio.run(_send(cluster.url, assignment.id, paths, packed))
    worker.exit(assignment)
    with Client(cluster.url) as client:
        stored = {artifact.name: artifact.sha256 for artifact in client.artifacts(job_id)}
    if stored != {path.name: sha256_of(path) for path in paths}:
        raise WrongResult("the artifacts are not the files that were sent")
    return seconds


async def _send(url: str, assignment_id: str, paths: list[Path], packed: bool) -> float:
    client = ServiceClient(url)
    began = time.perf_counter()
    if packed:
        sources = {sha256_of(path): path for path in paths}
        files = FileSet(outputs={path.name: sha256 for sha256, path in sources.items()})
        await ScriptFiles(client, assignment_id, None).store(files, sources.get)
    else:
        for path in paths:
            route = f"/v1/workers/assignments/{assignment_id}/artifacts/{path.name}"
            await client.upload(route, path)
    seconds = time.perf_counter() - began
    await client.close()
    return seconds
