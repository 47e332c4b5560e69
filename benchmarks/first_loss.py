"""Linear(10, 1) on 100 rows and two ranks, or one where there is just one GPU. Ours: POST to the
first epoch in the job's stream, on a warm worker. The same as a script: the launch of torchrun to
the first printed loss.
"""

import subprocess
import time

from benchmarks.harness import PEERS, Bench, CannotRun, judge, next_epoch, ratios, show, torchrun
from benchmarks.machine import accelerator_for, gpu_count
from tests.support.cluster import TINY_JOB, Cluster, on

TRIALS = 5
TARGET = 25
RANKS = 1 if gpu_count() == 1 else 2
JOB = TINY_JOB | on("ddp", RANKS) | {"epochs": 10}


def run(bench: Bench) -> None:
    with bench.cluster(RANKS) as cluster:
        seconds = bench.interleave(
            {"ours": lambda: ours(cluster), "torchrun": lambda: _torchrun(bench)}
        )
    show("Trainport", seconds["ours"], "s", digits=3)
    show("torchrun", seconds["torchrun"], "s", digits=3)
    sooner = show("sooner by", ratios(seconds["torchrun"], seconds["ours"]), "times", digits=1)
    judge(f"{TARGET} times sooner", met=sooner >= TARGET)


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
