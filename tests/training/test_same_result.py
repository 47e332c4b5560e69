"""The number of devices changes the speed and not the result.

These use SGD, because Adam would hide a wrongly scaled gradient.
"""

import json
import re

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.support.cluster import TINY_JOB, on
from tests.support.plain_loop import (
    TOLERANCE,
    assert_matches_plain_loop,
    assert_same_result,
    losses_of,
    plain_model,
    weights_of,
)
from tests.support.workers import TRAIN_IMAGES
from trainport.spec import DatasetSpec, ResolvedSpec
from trainport_worker.data.split import split_rows
from trainport_worker.data.synthetic import generate

MLP = {
    "model": {"name": "mlp", "hidden": [16]},
    "dataset": {"name": "synthetic", "samples": 50, "features": 6, "classes": 3},
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "epochs": 5,
    "batch_size": 16,
}
BATCH_NORM = {"name": "mlp", "hidden": [16], "batch_norm": True}


def with_data(job, **changes):
    return job | {"dataset": job["dataset"] | changes}


def rows_seen(cluster, job):
    """The first input of every row that a rank trained on, in order."""
    passes = re.findall(r"rows (\[.*\])", cluster.logs(job["id"]))
    return [value for rows in passes for value in json.loads(rows)]


@pytest.mark.parametrize("strategy", ["dp", "ddp"])
@pytest.mark.parametrize(
    ("rows", "batch_size", "micro_batch_size"),
    [(9, 8, None), (3, 3, None), (23, 10, 2), (1, 4, None)],
    ids=[
        "an empty share",
        "shares of 2 and 1",
        "a short last batch",
        "one row",
    ],
)
def test_ragged_batches_match(cluster, strategy, rows, batch_size, micro_batch_size):
    sizes = {"batch_size": batch_size, "micro_batch_size": micro_batch_size, "epochs": 7}
    job = cluster.run(with_data(MLP, samples=rows) | sizes | on(strategy, 2) | {"seed": rows})
    assert [epoch["samples"] for epoch in cluster.metrics(job["id"])] == [rows] * 7
    assert_matches_plain_loop(cluster, job)


def test_class_weights_match_on_ranks_and_in_micro_batches(cluster):
    spec = with_data(MLP, samples=22, features=1, classes=5)
    counts = generate(DatasetSpec(**spec["dataset"], noise=0.1))[1].bincount(minlength=5)
    rarest = counts.where(counts > 0, 99).argmin().item()
    assert counts[rarest] <= 3
    weights = [10.0 if label == rarest else 1.0 for label in range(5)]
    loss = {"class_weights": weights, "label_smoothing": 0.1}
    changes = {"loss": loss, "batch_size": 7, "micro_batch_size": 2, "seed": 3}
    assert_matches_plain_loop(cluster, cluster.run(spec | changes | on("ddp", 3)))


@pytest.mark.parametrize(
    "changes",
    [
        {"loss": "mse"},
        {"loss": "l1"},
        {"loss": "huber"},
        {"loss": "binary_cross_entropy", "dataset": {"name": "synthetic", "classes": 2}},
        {"max_grad_norm": 0.05},
        {"deterministic": True},
        {"optimizer": {"name": "adam", "lr": 0.01, "weight_decay": 0.1}},
        {"optimizer": {"name": "adamw", "lr": 0.01}},
    ],
    ids=json.dumps,
)
def test_losses_and_optimizers_match(cluster, changes):
    job = cluster.run(TINY_JOB | {"batch_size": 60, "seed": 4} | changes | on("ddp", 2))
    assert_matches_plain_loop(cluster, job)


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        ("cosine", lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 20)),
        ("one_cycle", lambda sgd: lr_scheduler.OneCycleLR(sgd, 0.1, 20, cycle_momentum=False)),
        ({"name": "step", "step_epochs": 2}, lambda sgd: lr_scheduler.StepLR(sgd, 8)),
        ({"warmup_steps": 5}, lambda sgd: lr_scheduler.LinearLR(sgd, 1 / 5, total_iters=4)),
    ],
    ids=["cosine", "one_cycle", "step", "warmup"],
)
def test_schedules_match_torchs(cluster, schedule, reference):
    job = cluster.run(MLP | {"schedule": schedule, "seed": 5})
    assert_matches_plain_loop(cluster, job, schedule=reference)


@pytest.mark.parametrize(("strategy", "devices"), [("dp", 2), ("ddp", 3)])
def test_the_tutorial_network_matches_on_images(cluster, strategy, devices):
    class Tutorial(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.conv2 = nn.Conv2d(1, 64, 3), nn.Conv2d(64, 128, 3)
            self.fc1, self.fc2 = nn.Linear(12_800, 512), nn.Linear(512, 10)

        def forward(self, images):
            features = self.conv2(self.conv1(images).relu()).relu()
            features = nn.functional.adaptive_avg_pool2d(features, 10).reshape(-1, 12_800)
            return self.fc2(self.fc1(features).relu())

    dataset = {"name": "fashion_mnist", "limit": 30, "validation": 0}
    spec = {"model": "convnet", "dataset": dataset, "epochs": 1, "batch_size": 12, "seed": 6}
    job = cluster.run(spec | {"optimizer": {"name": "sgd", "lr": 0.01}} | on(strategy, devices))
    inputs = json.loads(cluster.artifact(job["id"], "model.json"))["inputs"]
    pixels, labels = (torch.from_numpy(array) for array in TRAIN_IMAGES)
    images = (pixels.unsqueeze(1) / 255 - inputs["mean"][0]) / inputs["std"][0]
    rows, _ = split_rows(labels, ResolvedSpec(**job["spec"]))
    data = images[rows], labels[rows].long()
    assert_matches_plain_loop(cluster, job, build=lambda _: Tutorial(), data=data)


def test_batch_norm_on_whole_batches_matches(cluster):
    spec = with_data(MLP, samples=48) | {"model": BATCH_NORM, "micro_batch_size": 16, "seed": 7}
    assert_matches_plain_loop(cluster, cluster.run(spec | on("ddp", 2)))


@pytest.mark.parametrize(
    ("rows", "batch_size", "micro_batch_size"),
    [(60, 24, 6), (25, 24, 6), (27, 8, 2)],
    ids=["even micro-batches", "a batch of one row", "a micro-batch of one row"],
)
def test_batch_norm_and_dropout_do_not_depend_on_the_ranks(
    cluster, rows, batch_size, micro_batch_size
):
    spec = with_data(MLP, samples=rows) | {
        "model": BATCH_NORM | {"dropout": 0.3},
        "optimizer": {"name": "sgd", "lr": 0.002 if micro_batch_size == 2 else 0.1},
        "batch_size": batch_size,
        "micro_batch_size": micro_batch_size,
        "epochs": 1 if micro_batch_size == 2 else 6,
        "seed": 8,
    }
    alone = cluster.run(spec)
    assert {epoch["samples"] for epoch in cluster.metrics(alone["id"])} == {rows}
    for devices in (2, 3):
        assert_same_result(cluster, cluster.run(spec | on("ddp", devices)), alone)


@pytest.mark.parametrize("strategy", ["dp", "ddp"])
@pytest.mark.parametrize("rows", [9, 11], ids=["a batch of one", "a share of one"])
def test_batch_norm_trains_on_a_single_row(cluster, strategy, rows):
    spec = with_data(MLP, samples=rows) | {"model": BATCH_NORM, "batch_size": 8, "epochs": 1}
    job = cluster.run(spec | on(strategy, 2) | {"tags": ["spy:record"]})
    assert len(set(rows_seen(cluster, job))) == rows


@pytest.mark.parametrize("strategy", ["dp", "ddp"])
def test_downloaded_batch_norm_weights_give_the_logged_score(cluster, strategy):
    spec = with_data(MLP, samples=96, validation=0.5) | {"model": BATCH_NORM, "seed": 9}
    job = cluster.run(spec | on(strategy, 2))
    inputs, targets = generate(DatasetSpec(**job["spec"]["dataset"]))
    _, rows = split_rows(targets, ResolvedSpec(**job["spec"]))
    model = plain_model(job["spec"]).eval()
    logged = {"model.safetensors": job["best"], "last.safetensors": cluster.metrics(job["id"])[-1]}
    for name, epoch in logged.items():
        model.load_state_dict(weights_of(cluster, job, name))
        outputs = model(inputs[rows])
        val_loss = nn.functional.cross_entropy(outputs, targets[rows]).item()
        accuracy = (outputs.argmax(1) == targets[rows]).float().mean().item()
        assert val_loss == pytest.approx(epoch["val_loss"], abs=1e-5)
        assert accuracy == pytest.approx(epoch["metrics"]["val_accuracy"])
    assert model[2].num_batches_tracked == 15


def test_five_validation_rows_count_once_on_any_number_of_ranks(cluster):
    spec = with_data(MLP, validation=0.1, classes=2) | {"micro_batch_size": 1, "seed": 1}
    records = [cluster.metrics(cluster.run(spec | on("ddp", n))["id"])[-1] for n in (1, 2, 3)]
    assert [record["val_samples"] for record in records] == [5, 5, 5]
    assert set(records[0]["metrics"]) == {"val_accuracy", "val_f1", "val_auc"}
    for record in records[1:]:
        assert record["val_loss"] == pytest.approx(records[0]["val_loss"], abs=1e-5)
        assert record["metrics"] == records[0]["metrics"]


def test_each_epoch_has_every_row_once_in_an_order_that_a_rerun_repeats(cluster):
    job = cluster.run(MLP | {"epochs": 2, "tags": ["spy:record"]})
    seen = rows_seen(cluster, job)
    every_row = sorted(generate(DatasetSpec(**job["spec"]["dataset"]))[0][:, 0].tolist())
    assert sorted(seen[:50]) == sorted(seen[50:]) == every_row
    assert seen[:50] != seen[50:]
    assert rows_seen(cluster, cluster.run(job["spec"])) == seen


def test_without_shuffle_the_rows_keep_their_order(cluster):
    job = cluster.run(MLP | {"epochs": 2, "shuffle": False, "tags": ["spy:record"]})
    inputs, _ = generate(DatasetSpec(**job["spec"]["dataset"]))
    assert rows_seen(cluster, job) == 2 * inputs[:, 0].tolist()


def test_ranks_share_one_recorded_seed_and_never_train_on_validation_rows(cluster):
    spec = with_data(MLP, validation=0.2) | {"epochs": 1, "batch_size": 20, "tags": ["spy:record"]}
    job = cluster.run(spec | on("ddp", 2))
    inputs, targets = generate(DatasetSpec(**job["spec"]["dataset"]))
    train, validation = split_rows(targets, ResolvedSpec(**job["spec"]))
    assert len(validation) == 10
    assert sorted([*train.tolist(), *validation.tolist()]) == list(range(50))
    assert sorted(rows_seen(cluster, job)) == sorted(inputs[train, 0].tolist())
    assert_same_result(cluster, cluster.run(job["spec"]), job)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("strategy", ["dp", "ddp"])
def test_half_precision_is_near_fp32_but_not_the_same(cluster, strategy, precision):
    spec = MLP | on(strategy, 2) | {"seed": 2, "max_grad_norm": 1}
    full, half = (losses_of(cluster.run(spec | {"precision": p})) for p in ("fp32", precision))
    assert half == pytest.approx(full, abs=0.05)
    assert half != pytest.approx(full, abs=TOLERANCE["atol"] / 10)
