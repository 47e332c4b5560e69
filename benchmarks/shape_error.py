"""A custom model with a wrong shape, while another job trains on every device: POST to its failure,
which comes from the check of waiting jobs.
"""

import time

from benchmarks.harness import Bench, CannotRun, judge, show
from tests.support.cluster import ENDLESS_JOB, TINY_JOB, Cluster, on, wait_until

TRIALS = 5
TARGET_SECONDS = 3
DEVICES = 2
CODE = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(7, 1)

    def forward(self, rows):
        return self.layer(rows)
"""
JOB = TINY_JOB | {"model": {"name": "custom", "code": CODE, "class": "Net"}}


def run(bench: Bench) -> None:
    with bench.cluster(DEVICES, allow_code=True) as cluster:
        busy = cluster.submit(ENDLESS_JOB | on("ddp", DEVICES))
        wait_until(lambda: cluster.job(busy)["progress"]["step"], "the other job's first steps")
        seconds = [_fail(cluster) for _ in range(bench.trials)]
    median = show("POST to the failure", seconds, "s", digits=3)
    judge(f"under {TARGET_SECONDS} s", met=median < TARGET_SECONDS)


def _fail(cluster: Cluster) -> float:
    began = time.perf_counter()
    job = cluster.wait(cluster.submit(JOB))
    seconds = time.perf_counter() - began
    if job["attempt"] or job["error"]["code"] != "invalid_model":
        raise CannotRun(f"the job did not fail for its shape while it waited: {job['error']}")
    return seconds
