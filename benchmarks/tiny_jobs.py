"""200 jobs of three steps on one worker with two devices, from the first POST to the last end. The
memory is what is resident after 20 such jobs, and again after the trials.
"""

import time

import psutil

from benchmarks.harness import Bench, CannotRun, judge, resident_megabytes, show
from tests.support.cluster import TINY_JOB, Cluster

TRIALS = 2
TARGET = 8
FLAT_MEGABYTES = 10
DEVICES = 2


def run(bench: Bench) -> None:
    with bench.cluster(DEVICES) as cluster:
        _jobs_a_second(cluster, bench.size(20, 2))
        agent = psutil.Process(cluster.workers[0].process.pid)
        processes = {
            "service": [psutil.Process(cluster.service.process.pid)],
            "agent": [agent],
            "fork server": agent.children(),
        }
        before = {name: resident_megabytes(each) for name, each in processes.items()}
        rates = [_jobs_a_second(cluster, bench.size(200, 6)) for _ in range(bench.trials)]
        after = {name: resident_megabytes(each) for name, each in processes.items()}
    rate = show("jobs", rates, "a second", digits=1)
    for name in processes:
        print(f"  {name:<44}{before[name]:>10.1f} MB before, {after[name]:.1f} after")
    judge(f"{TARGET} jobs a second", met=rate >= TARGET)
    growth = max(after[name] - before[name] for name in processes)
    judge(f"none grows by {FLAT_MEGABYTES} MB", met=growth < FLAT_MEGABYTES)


def _jobs_a_second(cluster: Cluster, count: int) -> float:
    began = time.perf_counter()
    for job_id in [cluster.submit(TINY_JOB) for _ in range(count)]:
        if (job := cluster.wait(job_id))["status"] != "succeeded":
            raise CannotRun(f"a job has failed: {job['error']}")
    return count / (time.perf_counter() - began)
