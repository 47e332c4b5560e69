"""One service has 100,000 jobs, 10,000 of them queued, and a running job of 100,000 epochs. Another
has a tenth of each. A trial is the mean of 50 calls, one at a time.
"""

import itertools
from contextlib import ExitStack
from functools import partial

import uvloop

from benchmarks import history, wire
from benchmarks.harness import Bench, judge, ratios, require, show
from tests.support.cluster import TINY_JOB, Cluster
from tests.support.fake_worker import FakeWorker

TRIALS = 5
TARGET = 1.5
LONG_LEASE_SECONDS = 3600


def run(bench: Bench) -> None:
    size, calls = bench.size((100_000, 50), (200, 2))
    with ExitStack() as stack:
        urls, requests = {}, {}
        for jobs in (size, size // 10):
            cluster = stack.enter_context(bench.service(lease_seconds=LONG_LEASE_SECONDS))
            urls[jobs], requests[jobs] = cluster.url, _fill(cluster, jobs)
        worst = 0.0
        for name in requests[size]:
            large, small = bench.interleave(
                {jobs: partial(_mean_ms, urls[jobs], requests[jobs][name], calls) for jobs in urls}
            ).values()
            show(name, large, "ms")
            worst = max(worst, show("  against a tenth", ratios(large, small), "times"))
    judge(f"all within {TARGET} times", met=worst <= TARGET)


def _fill(cluster: Cluster, jobs: int) -> dict[str, bytes]:
    """Returns the requests to time."""
    worker, ended = FakeWorker(cluster.url, devices=1), jobs - jobs // 10
    with worker.http:
        short = history.train(cluster, worker, epochs=10)
        worker.exit(short)
        long = history.train(cluster, worker, epochs=jobs)
    history.copy_job(cluster, short.job_id, range(ended - 2))
    history.copy_job(cluster, cluster.submit(TINY_JOB), range(ended, jobs - 2))
    cluster.service.stop()  # It reads the queue's order as it starts.
    cluster.start_service()
    last = cluster.submit(TINY_JOB)
    place = cluster.job(last)["queue_position"]
    require(f"the last of {jobs - ended:,} queued jobs has that place", place == jobs - ended)
    paths = {
        "list": "",
        "list of the queued": "?status=queued",
        "list of the succeeded": "?status=succeeded",
        "status of the long job": f"/{long.job_id}",
        "status of the last in the queue": f"/{last}",
    }
    sync = {"worker": worker.offer, "running": worker.running}
    requests = {name: wire.request("GET", f"/v1/jobs{path}") for name, path in paths.items()}
    return requests | {"sync": wire.request("POST", "/v1/workers/sync", sync)}


def _mean_ms(url: str, message: bytes, calls: int) -> float:
    return 1000 * uvloop.run(wire.flood(url, itertools.repeat(message, calls), 1)) / calls
