"""Ending, validating and reporting by the step."""

import json

import pytest
import torch

from tests.support.cluster import on
from tests.support.plain_loop import plain_loss, plain_model, weights_of
from tests.training.test_endings import OVERFITTING
from trainport.spec import DatasetSpec
from trainport_worker.data.synthetic import generate
from trainport_worker.runtime.seeds import epoch_order

# Ten steps an epoch.
JOB = {
    "model": {"name": "mlp", "hidden": [16]},
    "dataset": {"name": "synthetic", "samples": 125, "classes": 3, "validation": 0.2},
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9},
    "batch_size": 10,
    "seed": 1,
}


def points(cluster, job):
    return cluster.call("GET", f"/v1/jobs/{job['id']}/steps?limit=1000").json()["data"]


def test_max_steps_ends_inside_an_epoch_which_is_validated_and_the_schedule_spans_them(cluster):
    job = cluster.run(JOB | {"max_steps": 23, "schedule": "cosine"} | on("ddp", 2))
    assert [job["progress"][key] for key in ("step", "steps", "epoch", "epochs")] == [23, 23, 3, 3]
    epochs = cluster.metrics(job["id"])
    assert [(epoch["samples"], epoch["val_samples"]) for epoch in epochs] == [
        (100, 25),
        (100, 25),
        (30, 25),
    ]
    assert 0 < epochs[-1]["lr"] < 0.001
    assert job["status_reason"] is None
    curve = points(cluster, job)
    assert (curve[0]["step"], curve[-1]["step"], curve[-1]["val_loss"]) == (
        1,
        23,
        epochs[-1]["val_loss"],
    )


def test_a_point_has_the_mean_loss_since_the_last_and_the_norm_before_clipping(cluster):
    dataset = JOB["dataset"] | {"samples": 100, "validation": 0}
    still = {"dataset": dataset, "optimizer": {"name": "sgd", "lr": 0}, "epochs": 1}
    for clipping in (None, 0.001):
        job = cluster.run(
            JOB | still | {"log_every_steps": 4, "max_grad_norm": clipping} | on("ddp", 2)
        )
        inputs, targets = generate(DatasetSpec(**job["spec"]["dataset"]))
        model, criterion = plain_model(job["spec"]), plain_loss(job["spec"]["loss"])
        model.load_state_dict(weights_of(cluster, job))
        curve, stretches = points(cluster, job), epoch_order(100, 1, 1).split(40)
        assert [point["step"] for point in curve] == [4, 8, 10]
        for point, rows in zip(curve, stretches, strict=True):
            assert point["loss"] == pytest.approx(
                criterion(model(inputs[rows]), targets[rows]).item()
            )
            loss = criterion(model(inputs[rows[-10:]]), targets[rows[-10:]])
            norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, model.parameters()))
            assert point["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)


def test_the_best_weights_and_early_stopping_follow_every_validation(cluster):
    spec = OVERFITTING | {"batch_size": 2, "optimizer": {"name": "adam", "lr": 0.002}}
    job = cluster.run(
        spec | {"validate_every_steps": 4, "early_stopping": {"patience": 5}} | on("ddp", 2)
    )
    validated = [point for point in points(cluster, job) if point["val_loss"] is not None]
    steps = [point["step"] for point in validated]
    assert steps == [step for step in range(1, steps[-1] + 1) if not step % 4 or not step % 15]
    best = min(validated, key=lambda point: point["val_loss"])
    assert validated[-6] == best == job["best_step"]
    assert "5 validations" in job["status_reason"]
    assert json.loads(cluster.artifact(job["id"], "model.json"))["step"] == best["step"]
    shorter = cluster.run(job["spec"] | {"max_steps": best["step"]})
    torch.testing.assert_close(
        weights_of(cluster, job, "model.safetensors"), weights_of(cluster, shorter)
    )


def test_more_steps_go_on_inside_the_epoch_as_a_longer_job_would(cluster):
    spec = JOB | {"deterministic": True, "log_every_steps": 1, "validate_every_steps": 7}
    job_id = cluster.run(spec | {"max_steps": 14})["id"]
    cluster.call("POST", f"/v1/jobs/{job_id}/resume", json={"max_steps": 25} | on("ddp", 3))
    moved, calm = cluster.wait(job_id), cluster.run(spec | {"max_steps": 25})
    assert (moved["losses"], points(cluster, moved)) == (calm["losses"], points(cluster, calm))
    for name in ("model.safetensors", "last.safetensors"):
        assert cluster.artifact(job_id, name) == cluster.artifact(calm["id"], name)
