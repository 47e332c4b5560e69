"""MLP 256-128 on Fashion-MNIST: 3 epochs, batch 128, SGD, fp32, one device, no validation. Ours:
POST to the job's end, with the data in the worker's cache. The textbook loop (DataLoader, ToTensor,
Normalize): its epochs alone, without its imports and set-up. Both may use every core.
"""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import PEERS, Bench, judge, ratios, show
from benchmarks.machine import accelerator_for
from tests.support.cluster import Cluster

TRIALS = 3
TARGET = 2.5
EPOCHS = 3
SAMPLES = EPOCHS * 60_000
JOB = {
    "model": {"name": "mlp", "hidden": [256, 128], "dropout": 0, "batch_norm": False},
    "dataset": {"name": "fashion_mnist", "validation": 0},
    "optimizer": {"name": "sgd", "lr": 0.05},
    "schedule": "constant",
    "batch_size": 128,
    "epochs": EPOCHS,
    "precision": "fp32",
}


def run(bench: Bench) -> None:
    root = bench.fashion_mnist()
    with bench.cluster(1, datasets_dir=root) as cluster:
        cluster.run(JOB | {"epochs": 1})
        trials = bench.interleave(
            {"Trainport": lambda: _ours(cluster), "textbook loop": lambda: _textbook(root)}
        )
    rates = {side: [SAMPLES / seconds for seconds, _ in trials[side]] for side in trials}
    for side, results in trials.items():
        show(side, rates[side], "samples/s", digits=0)
        show(f"{side}, last epoch", [loss for _, loss in results], "loss", digits=3)
    faster = show("faster by", ratios(rates["Trainport"], rates["textbook loop"]), "times")
    judge(f"{TARGET} times the samples a second", met=faster >= TARGET)


def _ours(cluster: Cluster) -> tuple[float, float]:
    began = time.perf_counter()
    job = cluster.run(JOB)
    return time.perf_counter() - began, job["losses"][-1]["loss"]


def _textbook(root: Path) -> tuple[float, float]:
    arguments = [str(PEERS / "textbook_mlp.py"), accelerator_for(1), str(root), str(EPOCHS)]
    seconds, loss = subprocess.check_output([sys.executable, *arguments]).split()
    return float(seconds), float(loss)
