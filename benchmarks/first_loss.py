"""Linear(10, 1) on 100 rows and two ranks, or one where there is just one GPU. Ours: POST to the
first epoch in the job's stream, on a warm worker. The same as a script: the launch of torchrun to
the first printed loss. With --against, both checkouts also take turns ten times for each trial.
"""

import subprocess
import time
from dataclasses import replace
from functools import partial

from benchmarks.harness import (
    OURS,
    PEERS,
    THEIRS,
    Bench,
    CannotRun,
    judge,
    next_epoch,
    ratios,
    show,
    torchrun,
)
from benchmarks.machine import accelerator_for, gpu_count
from tests.support.cluster import TINY_JOB, Cluster, on

TRIALS = 5
TARGET = 40
TURNS_PER_TRIAL = 10
REST_SECONDS = 0.4
"""Before each turn, so that no job finds the supervisor of the one before it still waiting."""
RANKS = 1 if gpu_count() == 1 else 2
JOB = TINY_JOB | on("ddp", RANKS) | {"epochs": 10}


def run(bench: Bench) -> None:
    with bench.cluster(RANKS) as cluster:
        seconds = bench.interleave(
            {"ours": lambda: ours(cluster), "torchrun": lambda: _torchrun(bench)}
        )
        if bench.against:
            with bench.cluster(RANKS, bench.against) as other:
                _compare(bench, {OURS: cluster, THEIRS: other})
    show("Trainport", seconds["ours"], "s", digits=3)
    show("torchrun", seconds["torchrun"], "s", digits=3)
    sooner = show("sooner by", ratios(seconds["torchrun"], seconds["ours"]), "times", digits=1)
    judge(f"{TARGET} times sooner", met=sooner >= TARGET)


def _compare(bench: Bench, clusters: dict[str, Cluster]) -> None:
    def after_a_rest(cluster: Cluster) -> float:
        time.sleep(REST_SECONDS)
        return ours(cluster)

    sides = {side: partial(after_a_rest, cluster) for side, cluster in clusters.items()}
    replace(bench, trials=1).interleave(sides)
    seconds = replace(bench, trials=bench.trials * bench.size(TURNS_PER_TRIAL, 1)).interleave(sides)
    for side in seconds:
        show(f"{side}, in turns", seconds[side], "s", digits=3)
    sooner = show(f"against {THEIRS}", ratios(seconds[THEIRS], seconds[OURS]), "times")
    judge(f"no later than {THEIRS}", met=sooner >= 1)


def ours(cluster: Cluster) -> float:
    began = time.perf_counter()
    job_id = cluster.submit(JOB)
    next_epoch(cluster, job_id)
    seconds = time.perf_counter() - began
    cluster.wait(job_id)
    return seconds


def _torchrun(bench: Bench) -> float:
    command = [*torchrun(RANKS, bench.folder), str(PEERS / "linear_ddp.py"), accelerator_for(RANKS)]
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launcher:
        lines = [(time.perf_counter(), line) for line in launcher.stdout or ()]
    for moment, line in lines:
        if line.startswith("Epoch 1,"):
            return moment - began
    raise CannotRun("torchrun printed no loss:\n" + "".join(line for _, line in lines))
