"""This checkout beside the one that `--against` names, each with its own service and warm worker,
on the same packages. A ratio above 1 means that this one is faster. The first loss is timed as in
`first_loss`, five times for each trial; training from POST to the job's end, on generated images.
"""

import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import first_loss
from benchmarks.harness import ROOT, Bench, CannotRun, ratios, show
from benchmarks.works import WORKS
from tests.support.cluster import Cluster

TRIALS = 5
EPOCHS = 3
FIRST_LOSSES_PER_TRIAL = 5
CASES = [("mlp", 1), ("mlp", first_loss.RANKS), ("small_cnn", 1)]


def run(bench: Bench) -> None:
    if bench.against is None:
        raise CannotRun("name the other checkout with --against")
    root = replace(bench, generated=True).fashion_mnist()
    with ExitStack() as stack:
        clusters = {
            side: stack.enter_context(bench.cluster(first_loss.RANKS, checkout, datasets_dir=root))
            for side, checkout in {"this": ROOT, "other": bench.against}.items()
        }
        _compare_first_losses(bench, clusters)
        for name, ranks in dict.fromkeys(CASES):
            work = WORKS[name]
            rows = work.batch_size * bench.size(work.steps, 2)
            dataset = {"name": work.data, "limit": rows}
            # An older checkout may have another default.
            job = work.job(dataset, ranks, epochs=EPOCHS) | {"precision": "fp32"}
            print(f"\n  -- {name} on {ranks} rank{'s' * (ranks > 1)}, {rows:,} images")
            _compare_training(bench, clusters, job, rows * EPOCHS)


def _compare_first_losses(bench: Bench, clusters: dict[str, Cluster]) -> None:
    sides = {side: partial(first_loss.ours, cluster) for side, cluster in clusters.items()}
    replace(bench, trials=1).interleave(sides)
    seconds = replace(bench, trials=bench.trials * FIRST_LOSSES_PER_TRIAL).interleave(sides)
    print("\n  -- first loss")
    for side in seconds:
        show(side, seconds[side], "s", digits=3)
    show("this against the other", ratios(seconds["other"], seconds["this"]), "times")


def _compare_training(
    bench: Bench, clusters: dict[str, Cluster], job: dict[str, Any], samples: int
) -> None:
    def train(cluster: Cluster) -> tuple[float, float]:
        began = time.perf_counter()
        loss = cluster.run(job)["losses"][-1]["loss"]
        return samples / (time.perf_counter() - began), loss

    sides = {side: partial(train, cluster) for side, cluster in clusters.items()}
    replace(bench, trials=1).interleave(sides)
    rates = {}
    for side, trials in bench.interleave(sides).items():
        rates[side], losses = zip(*trials, strict=True)
        label = f"{side}, to a loss of {statistics.median(losses):.6f}"
        show(label, rates[side], "samples/s", digits=0)
    show("this against the other", ratios(rates["this"], rates["other"]), "times")
