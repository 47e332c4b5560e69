"""The sweep in examples/sweep_fashion_mnist.yaml, 16 random MLPs of 9 epochs, with the default
halving and without any. Each trial of this benchmark has another seed, which both sweeps share,
so they draw the same 16 settings and train them alike. Nothing here is timed.
"""

from typing import Any

from benchmarks.harness import ROOT, Bench, CannotRun, judge, show
from tests.support.cluster import Cluster
from trainport import Client
from trainport.cli.spec_file import read_spec
from trainport.groups import Sweep

TRIALS = 3
SPEC = ROOT / "examples" / "sweep_fashion_mnist.yaml"
TARGET_POINTS = 0.5
TARGET_PERCENT = 40


def run(bench: Bench) -> None:
    spec = read_spec(str(SPEC)).values
    job = spec["job"] | {"deterministic": True}
    if bench.quick:
        job["dataset"] = {"name": "synthetic", "classes": 3, "validation": 0.2}
    spec |= {"trials": bench.size(spec["trials"], 4)}
    settings = {} if bench.quick else {"datasets_dir": bench.fashion_mnist()}
    full, halved, percent = [], [], []
    with bench.cluster(2, **settings) as cluster:
        for seed in range(bench.trials):
            seeded = spec | {"job": job | {"seed": seed}}
            full.append(_accuracy(_sweep(cluster, seeded | {"halving": False})))
            sweep = _sweep(cluster, seeded)
            halved.append(_accuracy(sweep))
            percent.append(100 * sweep.epochs_trained / sweep.epochs_in_full)
            print(
                f"  seed {seed}: {full[-1]:.2f}% in {sweep.epochs_in_full} epochs; "
                f"with halving {halved[-1]:.2f}% in {sweep.epochs_trained}",
                flush=True,
            )
    behind = [a - b for a, b in zip(full, halved, strict=True)]
    show("best accuracy of the full sweep", full, "%")
    show("best accuracy with halving", halved, "%")
    show("halving is behind by", behind, "points")
    show("halving's share of the epochs", percent, "%", digits=0)
    judge(f"always within {TARGET_POINTS} points", met=max(behind) <= TARGET_POINTS)
    judge(f"always at most {TARGET_PERCENT}% of the epochs", met=max(percent) <= TARGET_PERCENT)


def _sweep(cluster: Cluster, spec: dict[str, Any]) -> Sweep:
    with Client(cluster.url) as client:
        return client.wait_for_sweep(client.submit_sweep(spec).id)


def _accuracy(sweep: Sweep) -> float:
    if sweep.best is None or sweep.best.value is None:
        raise CannotRun(f"the sweep is {sweep.status}: {sweep.status_reason}")
    return 100 * sweep.best.value
