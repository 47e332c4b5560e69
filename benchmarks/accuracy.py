"""What the defaults reach on public data, with only the columns named. A fifth of the rows
validates, unless the set has a test part. The score is that of the weights that the job keeps, and
the time runs from POST /v1/jobs to its end. Each trial draws its own seed, and with it its split.
"""

import json
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, Bench, CannotRun, judge, show, upload_dataset
from tests.support.cluster import Cluster, on

TRIALS = 1
_LIGHT_SECONDS = 120
_LONGEST_SECONDS = 6 * 3600
_QUICK = {"limit": 64, "validation": 0.01}


@dataclass(frozen=True)
class Case:
    file: str | None
    """In --data. None for a built-in dataset."""
    dataset: dict[str, Any] = field(default_factory=dict)
    job: dict[str, Any] = field(default_factory=dict)
    test_file: str | None = None
    weights: str | None = None
    """A repository on the Hugging Face Hub, whose weights go through POST /v1/files."""
    accuracy: float | None = None
    rmse: float | None = None
    """With neither of these two targets, the loss has to fall."""


def _fifth(target: str, **columns: str) -> dict[str, Any]:
    return {"target": target, "validation": 0.2, **columns}


_CIFAR = "cifar10-sample.zip"
_SENTENCES = {"target": "label", "text": "sentence"}
_TUTORIAL = json.loads((ROOT / "examples" / "convnet_cifar10_dp.json").read_text())
LIGHT = {
    "penguins": Case("penguins.csv", _fifth("species"), accuracy=0.95),
    "housing": Case("housing.csv", _fifth("median_house_value"), rmse=55_000),
    "wine": Case("winequality-white.csv", _fifth("quality"), {"task": "regression"}, rmse=0.72),
    "sst2": Case("sst2-train.tsv", _SENTENCES, test_file="sst2-test.tsv", accuracy=0.79),
    "waimai": Case("waimai_10k.csv", _fifth("label", text="review"), accuracy=0.88),
    "movielens": Case(
        "movielens/ratings.csv", _fifth("rating", user="userId", item="movieId"), rmse=0.88
    ),
}
HEAVY = {
    "small_cnn": Case(_CIFAR, job={"model": "small_cnn"}, accuracy=0.6),
    "convnet_dp": Case(_CIFAR, job=_TUTORIAL),
    "convnet_ddp": Case(_CIFAR, job=_TUTORIAL | on("ddp", 2)),
    "resnet18": Case(_CIFAR, job={"model": {"name": "resnet18"}}, weights="timm/resnet18.a1_in1k"),
    "distilbert": Case(
        "sst2-train.tsv",
        _SENTENCES,
        {"model": {"name": "huggingface", "repo": "distilbert/distilbert-base-uncased"}},
        test_file="sst2-test.tsv",
        accuracy=0.85,
    ),
    "fashion_mnist": Case(
        None,
        {"name": "fashion_mnist"},
        {
            "model": "small_cnn",
            "epochs": 4,
            "batch_size": 128,
            "optimizer": {"name": "adamw", "lr": 0.003},
            "schedule": "one_cycle",
            **on("ddp", 2),
        },
        accuracy=0.915,
    ),
}
CASES = LIGHT | HEAVY


def run(bench: Bench) -> None:
    if not (bench.data or bench.cases):
        print("  skipped: give --data a folder with the files")
        return
    cases = {name: CASES[name] for name in bench.cases or LIGHT}
    for case in cases.values():
        for name in filter(None, [case.file, case.test_file]):
            _find(bench, name)
    models = bench.folder / "models"
    models.mkdir()
    settings = {"datasets_dir": bench.fashion_mnist()} if "fashion_mnist" in cases else {}
    with bench.cluster(2, data_root=models, **settings) as cluster:
        for name, case in cases.items():
            spec = case.job | {"dataset": _dataset(case, bench, cluster)}
            if isinstance(model := spec.get("model"), dict):
                spec["model"] = _with_weights(model, case, cluster, models)
            if bench.quick:
                spec |= {"epochs": 2, "dataset": spec["dataset"] | _QUICK}
            _report(name, case, [_train(cluster, spec) for _ in range(bench.trials)])


def _find(bench: Bench, name: str) -> Path:
    if bench.data is None or not (bench.data / name).is_file():
        raise CannotRun(f"{name} is needed. Give --data a folder that has it.")
    return bench.data / name


def _dataset(case: Case, bench: Bench, cluster: Cluster) -> dict[str, Any]:
    files = {"id": case.file, "validation": case.test_file}
    return case.dataset | {
        key: upload_dataset(cluster, _find(bench, name))["id"]
        for key, name in files.items()
        if name
    }


def _with_weights(
    model: dict[str, Any], case: Case, cluster: Cluster, data_root: Path
) -> dict[str, Any]:
    """They are fetched here, so that no download is timed."""
    if case.weights:
        with (download(case.weights) / "model.safetensors").open("rb") as file:
            stored = cluster.call("POST", "/v1/files", files={"file": file}).json()
        return model | {"weights": stored["id"]}
    shutil.copytree(download(model["repo"]), data_root / model["repo"])
    return model


def download(repo: str) -> Path:
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(repo, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    except (ImportError, OSError) as error:
        raise CannotRun(f"{repo} needs the huggingface extra and the network: {error}") from error


@dataclass(frozen=True)
class Trial:
    seconds: float
    metrics: dict[str, float]
    losses: list[float]


def _train(cluster: Cluster, spec: dict[str, Any]) -> Trial:
    began = time.perf_counter()
    job = cluster.wait(cluster.submit(spec), _LONGEST_SECONDS)
    seconds = time.perf_counter() - began
    if job["status"] != "succeeded":
        raise CannotRun(f"a job is {job['status']}: {job['error']}")
    losses = [epoch["loss"] for epoch in cluster.metrics(job["id"])]
    return Trial(seconds, job["best"]["metrics"], losses)


def _report(name: str, case: Case, trials: list[Trial]) -> None:
    metric = "val_rmse" if case.rmse else "val_accuracy"
    score = show(name, [trial.metrics[metric] for trial in trials], metric, digits=3)
    seconds = show("  took", [trial.seconds for trial in trials], "s", digits=1)
    if case.rmse:
        target, met = f"at most {case.rmse:,}", score <= case.rmse
    elif case.accuracy:
        target, met = f"at least {case.accuracy}", score >= case.accuracy
    else:
        first = show("  first epoch", [trial.losses[0] for trial in trials], "loss", digits=3)
        last = show("  last epoch", [trial.losses[-1] for trial in trials], "loss", digits=3)
        target, met = "a falling loss", last < first
    if name in LIGHT:
        target, met = f"{target} within {_LIGHT_SECONDS} s", met and seconds <= _LIGHT_SECONDS
    judge(target, met=met)
