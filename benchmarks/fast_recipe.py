"""`fast_cnn` with its defaults on the zip that --cifar10 names, on two devices. If it misses the
target, `small_cnn` and `resnet18` get as many epochs as take the same time. The score is that of
the weights that the job keeps, on the zip's test folder.
"""

import time
from typing import Any

from benchmarks.harness import Bench, CannotRun, judge, show, upload_dataset
from tests.support.cluster import Cluster, on

TRIALS = 1
_TARGET = 0.82
_LONGEST_SECONDS = 6 * 3600
_RIVALS = ("small_cnn", "resnet18")


def run(bench: Bench) -> None:
    if not bench.cifar10:
        print("  skipped: give --cifar10 a zip of CIFAR-10 images in class folders")
        return
    with bench.cluster(2) as cluster:
        dataset = {"id": upload_dataset(cluster, bench.cifar10)["id"], "augment": True}
        spec = {"dataset": dataset | bench.size({}, {"limit": 64, "validation": 0.002})}
        spec |= on("ddp", 2)
        fast = spec | {"model": "fast_cnn"} | bench.size({}, {"epochs": 1})
        accuracy, seconds = _measure(bench, cluster, fast)
        judge(f"an accuracy of {_TARGET} in 10 epochs", met=accuracy >= _TARGET)
        for model in _RIVALS * (accuracy < _TARGET):
            rival = spec | {"model": model, "schedule": "cosine"}
            epoch_seconds = _train(cluster, rival | {"epochs": 1})[1]
            _measure(bench, cluster, rival | {"epochs": max(1, round(seconds / epoch_seconds))})


def _measure(bench: Bench, cluster: Cluster, spec: dict[str, Any]) -> tuple[float, float]:
    accuracies, seconds = zip(*(_train(cluster, spec) for _ in range(bench.trials)), strict=True)
    label = f"{spec['model']}, {spec.get('epochs', 10)} epochs"
    return show(f"{label}: accuracy", accuracies, "", 4), show(f"{label}: time", seconds, "s", 1)


def _train(cluster: Cluster, spec: dict[str, Any]) -> tuple[float, float]:
    began = time.monotonic()
    job = cluster.wait(cluster.submit(spec), _LONGEST_SECONDS)
    if job["status"] != "succeeded":
        raise CannotRun(f"{spec['model']} has {job['status']}: {job['error']}")
    return job["best"]["metrics"]["val_accuracy"], time.monotonic() - began
