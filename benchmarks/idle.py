"""A service and a worker that have run one job, and then have nothing to do for 10 s a trial. The
worker is its agent and the fork server, which holds torch.
"""

import time

import psutil

from benchmarks.harness import Bench, cpu_seconds, judge, resident_megabytes, show
from tests.support.cluster import TINY_JOB

TRIALS = 2
TARGET_MEGABYTES = 150
TARGET_PERCENT = 1


def run(bench: Bench) -> None:
    seconds = bench.size(10, 1)
    with bench.cluster(1) as cluster:
        cluster.run(TINY_JOB)
        agent = psutil.Process(cluster.workers[0].process.pid)
        sides = {
            "service": [psutil.Process(cluster.service.process.pid)],
            "worker": [agent, *agent.children()],
        }
        percent: dict[str, list[float]] = {side: [] for side in sides}
        for _ in range(bench.trials):
            before = {side: cpu_seconds(processes) for side, processes in sides.items()}
            time.sleep(seconds)
            for side, processes in sides.items():
                percent[side].append(100 * (cpu_seconds(processes) - before[side]) / seconds)
        megabytes = {side: resident_megabytes(processes) for side, processes in sides.items()}
    busiest = max(show(f"{side}, CPU", percent[side], "% of a core") for side in sides)
    for side in sides:
        print(f"  {f'{side}, resident':<44}{megabytes[side]:>10.0f} MB")
    judge(f"service under {TARGET_MEGABYTES} MB", met=megabytes["service"] < TARGET_MEGABYTES)
    judge(f"each under {TARGET_PERCENT}% of a core", met=busiest < TARGET_PERCENT)
