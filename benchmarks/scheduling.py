"""A seeded simulation of the real `plan`, beside plain FIFO: 10,000 jobs of 8 owners on 50 workers
of 8 GPUs. Jobs take 1 to 32 devices on 1 to 4 workers, 0.5% are urgent, and one owner submits a
third of all, in sweeps. The planner knows no job's length. A fifth of the jobs run users' code, and
so borrow no devices. A preempted job keeps its progress, but holds its devices for 10 s to stop and
30 s to resume, which count as idle. Utilisation is taken until the last submit. Fairness is Jain's
index of each owner's devices as a part of their max-min fair share, averaged over the time for
which jobs wait. Each trial has another seed.
"""

import statistics

from benchmarks.harness import Bench, judge, show
from benchmarks.simulation import LONGEST_SECONDS, Outcome, fair_share, fifo, simulate, workload

TRIALS = 1
TARGET_UTILISATION = 92
TARGET_PASS_MILLISECONDS = 50
WORKERS, JOBS = 50, 10_000
LOADS = (0.95, 1.2)


def run(bench: Bench) -> None:
    for load in LOADS:
        results = {}
        for name, policy in {"FIFO": fifo, "Trainport": fair_share}.items():
            print(f"  {name}, with work arriving at {load:.0%} of capacity")
            results[name] = [
                simulate(workload(seed, JOBS, WORKERS, load), WORKERS, policy)
                for seed in range(bench.trials)
            ]
            _report(results[name])
        ours = results["Trainport"]
        utilisation = statistics.median(100 * each.utilisation for each in ours)
        judge(f"{TARGET_UTILISATION}% utilisation", met=utilisation >= TARGET_UTILISATION)
        # A job that gathers devices waits at most for those that hold them to end.
        is_bounded = max(each.passed_over for each in ours) < LONGEST_SECONDS
        judge("no job passed over for as long as the longest job runs", met=is_bounded)
        slowest = max(_percentile(each.pass_seconds, 99) for each in ours) * 1000
        target = f"99% of passes under {TARGET_PASS_MILLISECONDS} ms"
        judge(target, met=slowest < TARGET_PASS_MILLISECONDS)


def _report(outcomes: list[Outcome]) -> None:
    figures = {
        "utilisation": (lambda o: 100 * o.utilisation, "%"),
        "fairness": (lambda o: o.fairness, "of 1"),
        "median wait": (lambda o: statistics.median(o.waits) / 60, "min"),
        "longest wait": (lambda o: max(o.waits) / 60, "min"),
        "longest wait, not the sweeping owner's": (lambda o: max(o.light_waits) / 60, "min"),
        "longest that a job was passed over": (lambda o: o.passed_over / 60, "min"),
        "longest wait of an urgent job": (lambda o: max(o.urgent_waits) / 60, "min"),
        "preemptions": (lambda o: o.preemptions, "jobs"),
        "a pass, median": (lambda o: 1000 * statistics.median(o.pass_seconds), "ms"),
        "a pass, 99th percentile": (lambda o: 1000 * _percentile(o.pass_seconds, 99), "ms"),
        "a pass, slowest": (lambda o: 1000 * max(o.pass_seconds), "ms"),
    }
    for label, (figure, unit) in figures.items():
        show(f"  {label}", [figure(outcome) for outcome in outcomes], unit)


def _percentile(values: list[float], percent: int) -> float:
    return statistics.quantiles(values, n=100)[percent - 1]
