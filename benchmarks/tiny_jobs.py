"""100 jobs of three steps on one worker with two devices, from the first POST to the last end. The
memory is what is resident after 20 such jobs, and again after the trials. With --against, that
checkout takes turns with this one.
"""

import time
from contextlib import ExitStack
from functools import partial

import psutil

from benchmarks.harness import (
    OURS,
    THEIRS,
    Bench,
    CannotRun,
    cpu_seconds,
    judge,
    ratios,
    resident_megabytes,
    show,
)
from tests.support.cluster import TINY_JOB, Cluster

TRIALS = 3
TARGET_TIMES = 2
"""Against release 0.1.0."""
FLAT_MEGABYTES = 10
DEVICES = 2


def run(bench: Bench) -> None:
    with ExitStack() as stack:
        clusters = {
            side: stack.enter_context(bench.cluster(DEVICES, checkout))
            for side, checkout in bench.checkouts.items()
        }
        for cluster in clusters.values():
            _trial(cluster, bench.size(20, 2))
        processes = _processes(clusters[OURS])
        before = {name: resident_megabytes(each) for name, each in processes.items()}
        count = bench.size(100, 6)
        trials = bench.interleave({s: partial(_trial, each, count) for s, each in clusters.items()})
        after = {name: resident_megabytes(each) for name, each in processes.items()}
    rates = {}
    for side, results in trials.items():
        rates[side], service_ms, agent_ms = zip(*results, strict=True)
        show(side, rates[side], "jobs a second", digits=1)
        show("  the service's CPU", service_ms, "ms a job", digits=0)
        show("  the agent's CPU", agent_ms, "ms a job", digits=0)
    if THEIRS in rates:
        times = show(f"against {THEIRS}", ratios(rates[OURS], rates[THEIRS]), "times")
        judge(f"{TARGET_TIMES} times {THEIRS}", met=times >= TARGET_TIMES)
    for name in processes:
        print(f"  {name:<44}{before[name]:>10.1f} MB before, {after[name]:.1f} after")
    growth = max(after[name] - before[name] for name in processes)
    judge(f"none grows by {FLAT_MEGABYTES} MB", met=growth < FLAT_MEGABYTES)


def _processes(cluster: Cluster) -> dict[str, list[psutil.Process]]:
    agent = psutil.Process(cluster.workers[0].process.pid)
    service = psutil.Process(cluster.service.process.pid)
    return {"service": [service], "agent": [agent], "fork server": agent.children()}


def _trial(cluster: Cluster, count: int) -> tuple[float, ...]:
    """Jobs a second, and the milliseconds of CPU that one costs the service and the agent."""
    service, agent, _ = _processes(cluster).values()
    began, before = time.perf_counter(), [cpu_seconds(service), cpu_seconds(agent)]
    for job_id in [cluster.submit(TINY_JOB) for _ in range(count)]:
        if (job := cluster.wait(job_id))["status"] != "succeeded":
            raise CannotRun(f"a job has failed: {job['error']}")
    rate, after = count / (time.perf_counter() - began), [cpu_seconds(service), cpu_seconds(agent)]
    return rate, *(1000 * (new - old) / count for old, new in zip(before, after, strict=True))
