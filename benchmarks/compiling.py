"""The jobs of `throughput` on one device, with and without `compile`. The first compiled job of a
model finds none of its kernels in the worker's cache, and the later ones find all. The start is the
time from POST to end, less the epochs at the pace of those after the first.
"""

import math
import statistics
import time
from functools import partial
from typing import Any, NamedTuple

from benchmarks import works
from benchmarks.harness import Bench, ratios, show
from benchmarks.works import WORKS
from tests.support.cluster import Cluster

TRIALS = 2
EPOCHS = 3
_PATIENCE_SECONDS = 900


class Trial(NamedTuple):
    start_seconds: float
    epoch_seconds: float


def run(bench: Bench) -> None:
    chosen = bench.works or [name for name, work in WORKS.items() if not work.precision]
    with bench.cluster(1, datasets_dir=bench.fashion_mnist()) as cluster:
        for name in chosen:
            work = WORKS[name]
            print(f"\n  -- {name}")
            if not (data := works.load(work.data, bench, cluster)):
                print("  skipped: give --generated, --cifar10, or a --datasets-dir with CIFAR-10")
                continue
            dataset = data.ours | {"limit": work.rows(bench, 1)}
            _compare(bench, cluster, work.job(dataset, 1, EPOCHS))


def _compare(bench: Bench, cluster: Cluster, job: dict[str, Any]) -> None:
    sides = {on: partial(_trial, cluster, job | {"compile": on}) for on in (False, True)}
    show("the start, compiled for the first time", [sides[True]().start_seconds], "s", digits=1)
    trials = bench.interleave(sides)
    (plain_starts, plain), (starts, compiled) = (zip(*trials[on], strict=True) for on in sides)
    cost = show("the start, from the cache", starts, "s", digits=1)
    cost -= show("the start, not compiled", plain_starts, "s", digits=1)
    show("the speed of compiled epochs", ratios(plain, compiled), "times")
    saved = 1 - statistics.median(ratios(compiled, plain))
    if saved > 0:
        print(f"  with the cache it pays for a job of more than {math.ceil(cost / saved)} s")
    else:
        print("  it never pays")


def _trial(cluster: Cluster, spec: dict[str, Any]) -> Trial:
    began = time.perf_counter()
    job = cluster.run(spec, _PATIENCE_SECONDS)
    seconds = time.perf_counter() - began
    pace = statistics.mean(epoch["seconds"] for epoch in cluster.metrics(job["id"])[1:])
    return Trial(seconds - EPOCHS * pace, pace)
