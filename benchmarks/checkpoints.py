"""resnet18 with Adam on one device, with frequent checkpoints and with none but the last. The extra
time from POST to end, divided by the extra checkpoints stored, is what one costs: the copy, and
the write, hash, upload and the service's sync, which share the machine with training. The share
is that cost over the default interval, in which there is one checkpoint.
"""

import math
import time
from dataclasses import dataclass

from benchmarks.harness import Bench, CannotRun, judge, show
from tests.support.cluster import Cluster
from trainport.spec import JobSpec

TRIALS = 3
TARGET_PERCENT = 2
DEFAULT_INTERVAL_SECONDS = JobSpec.model_fields["checkpoint_every_seconds"].default
FREQUENT_SECONDS = 2
NEVER_SECONDS = 1e6
RUN_SECONDS = 10
JOB = {
    "model": "resnet18",
    # With validation, a checkpoint also holds the best epoch's weights.
    "dataset": {"name": "fashion_mnist", "limit": 256, "validation": 0.1, "image_size": 32},
    "optimizer": "adam",
    "batch_size": 32,
    "seed": 0,
}


@dataclass(frozen=True)
class Trial:
    seconds: float
    checkpoints: int


def run(bench: Bench) -> None:
    with bench.cluster(1, datasets_dir=bench.fashion_mnist()) as cluster:
        first = cluster.run(JOB | {"epochs": 2})
        epochs = math.ceil(RUN_SECONDS / cluster.metrics(first["id"])[-1]["seconds"])
        trials = bench.interleave(
            {
                "none": lambda: _train(cluster, epochs, NEVER_SECONDS),
                f"every {FREQUENT_SECONDS} s": lambda: _train(cluster, epochs, FREQUENT_SECONDS),
            }
        )
    for side, results in trials.items():
        show(f"{epochs} epochs, {side}", [trial.seconds for trial in results], "s")
        show("  stored", [trial.checkpoints for trial in results], "checkpoints", digits=0)
    costs = [_cost(*pair) for pair in zip(*trials.values(), strict=True)]
    show("one checkpoint costs", costs, "s", digits=3)
    shares = [100 * cost / DEFAULT_INTERVAL_SECONDS for cost in costs]
    share = show(f"of every {DEFAULT_INTERVAL_SECONDS} s, that is", shares, "%")
    judge(f"under {TARGET_PERCENT}%", met=share < TARGET_PERCENT)


def _train(cluster: Cluster, epochs: int, interval_seconds: float) -> Trial:
    began = time.perf_counter()
    job = cluster.run(JOB | {"epochs": epochs, "checkpoint_every_seconds": interval_seconds})
    seconds = time.perf_counter() - began
    stored = sum(event["type"] == "checkpoint" for event in cluster.events(job["id"]))
    cluster.call("DELETE", f"/v1/jobs/{job['id']}")
    return Trial(seconds, stored)


def _cost(plain: Trial, frequent: Trial) -> float:
    if frequent.checkpoints <= plain.checkpoints:
        raise CannotRun("the job ended before its first checkpoint. Is the machine quiet?")
    return (frequent.seconds - plain.seconds) / (frequent.checkpoints - plain.checkpoints)
