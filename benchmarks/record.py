"""`fast_cnn` at the size of the CIFAR-10 speed records, on one device, from POST /v1/jobs to the
job's end. An untimed job has put the images into the worker's cache. They are CIFAR-10 if
--datasets-dir has it. Otherwise they are generated, and only the time is measured.
"""

import time
from typing import Any

from torchvision.datasets import CIFAR10

from benchmarks import generated
from benchmarks.harness import Bench, CannotRun, judge, show, upload_dataset
from benchmarks.machine import accelerator_for
from tests.support.cluster import Cluster

TRIALS = 3
_ACCURACY, _SECONDS = 0.94, 5
_IMAGES = 60_000
_JOB = {
    "model": {"name": "fast_cnn", "hidden": [64, 256, 256]},
    "optimizer": {"name": "muon", "lr": 0.06, "momentum": 0.6},
    "batch_size": 2000,
    "epochs": 10,
    "precision": "auto",
}
_QUICK = {"model": {"name": "fast_cnn", "hidden": [8, 8, 8]}, "batch_size": 32, "epochs": 1}


def run(bench: Bench) -> None:
    if accelerator_for(1) != "cuda" and not bench.quick:
        print("  skipped: without a GPU a trial takes hours")
        return
    root = bench.datasets_dir
    is_real = bool(root and (root / CIFAR10.base_folder).exists()) and not bench.quick
    with bench.cluster(1, **({"datasets_dir": root} if is_real else {})) as cluster:
        dataset: dict[str, Any] = {"name": "cifar10"}
        if not is_real:
            images = generated.write_cifar10(bench.folder / "images.zip", bench.size(_IMAGES, 120))
            dataset = {"id": upload_dataset(cluster, images)["id"], "validation": 1 / 6}
        spec = _JOB | {"dataset": dataset} | bench.size({}, _QUICK)
        _train(cluster, spec | {"max_steps": 1})
        accuracies, times = zip(*(_train(cluster, spec) for _ in range(bench.trials)), strict=True)
    seconds = show("from POST to the end", times, "s")
    if is_real:
        accuracy = show("accuracy", accuracies, "", digits=4)
        judge(
            f"{_ACCURACY:.0%} within {_SECONDS} s",
            met=accuracy >= _ACCURACY and seconds <= _SECONDS,
        )
    else:
        print("  left out: accuracy was not measured, as --datasets-dir has no CIFAR-10")
        judge(f"within {_SECONDS} s, on generated images", met=seconds <= _SECONDS)


def _train(cluster: Cluster, spec: dict[str, Any]) -> tuple[float, float]:
    began = time.perf_counter()
    job = cluster.wait(cluster.submit(spec), timeout=600)
    if job["status"] != "succeeded":
        raise CannotRun(f"the job has {job['status']}: {job['error']}")
    return job["best"]["metrics"]["val_accuracy"], time.perf_counter() - began
