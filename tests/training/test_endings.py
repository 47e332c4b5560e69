import json

import pytest
import torch

from tests.support.cluster import ENDLESS_JOB, TINY_JOB, on, wait_until
from tests.support.plain_loop import weights_of

OVERFITTING = {
    "model": {"name": "mlp", "hidden": [64]},
    "dataset": {"name": "synthetic", "samples": 60, "noise": 2, "validation": 0.5},
    "optimizer": {"name": "adam", "lr": 0.02},
    "batch_size": 10,
    "epochs": 200,
    "seed": 1,
}


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def test_early_stopping_ends_all_ranks_and_keeps_the_best_weights(cluster):
    job = cluster.run(OVERFITTING | {"early_stopping": {"patience": 4}} | on("ddp", 2))
    epochs = cluster.metrics(job["id"])
    best = min(epochs, key=lambda epoch: epoch["val_loss"])
    assert job["best"] == best
    assert len(epochs) == best["epoch"] + 4
    assert "early" in job["status_reason"]
    assert json.loads(cluster.artifact(job["id"], "model.json"))["epoch"] == best["epoch"]
    shorter = cluster.run(job["spec"] | {"epochs": best["epoch"]})
    torch.testing.assert_close(
        weights_of(cluster, job, "model.safetensors"), weights_of(cluster, shorter)
    )


def test_early_stopping_wants_accuracy_to_rise(cluster):
    dataset = OVERFITTING["dataset"] | {"classes": 3, "noise": 0.3}
    stopping = {"metric": "val_accuracy", "patience": 3}
    job = cluster.run(OVERFITTING | {"dataset": dataset, "early_stopping": stopping})
    accuracies = [epoch["metrics"]["val_accuracy"] for epoch in cluster.metrics(job["id"])]
    assert len(accuracies) == accuracies.index(max(accuracies)) + 1 + 3


def test_cancel_stops_all_ranks_and_leaves_the_weights(cluster):
    job_id = cluster.submit(ENDLESS_JOB | on("ddp", 2))
    wait_until(lambda: cluster.job(job_id)["progress"]["step"], "a step")
    cluster.call("POST", f"/v1/jobs/{job_id}/cancel")
    job = cluster.wait(job_id)
    assert job["status"] == "cancelled"
    assert job["checkpoint"]["step"] == job["progress"]["step"]
    assert weights_of(cluster, job)["weight"].shape == (1, 10)


@pytest.mark.parametrize(("strategy", "devices"), [("single", 1), ("ddp", 2)])
def test_a_loss_that_turns_nan_fails_as_diverged(cluster, strategy, devices):
    spec = TINY_JOB | {
        "dataset": TINY_JOB["dataset"] | {"validation": 0.2},
        "optimizer": {"name": "sgd", "lr": 1000},
        "epochs": 100,
    }
    job = cluster.wait(cluster.submit(spec | on(strategy, devices)))
    assert (job["status"], job["error"]["code"], job["attempt"]) == ("failed", "diverged", 1)
    assert "optimizer.lr" in job["error"]["message"]
    assert job["losses"][-1]["val_loss"] is None
    assert job["best"]["epoch"] == 1
    assert weights_of(cluster, job, "model.safetensors")["weight"].isfinite().all()
    for route in ("", "/metrics", "/events"):
        reply = cluster.call("GET", f"/v1/jobs/{job['id']}{route}")
        json.loads(reply.text, parse_constant=refuse)
    stream = cluster.call("GET", f"/v1/jobs/{job['id']}/stream").text.splitlines()
    payloads = [line[5:] for line in stream if line.startswith("data:")]
    assert [json.loads(payload, parse_constant=refuse) for payload in payloads]


def test_weights_ruined_by_the_very_last_step_are_no_success(cluster):
    optimizer = {"name": "sgd", "lr": 1e9, "weight_decay": 1e9}
    spec = TINY_JOB | {"optimizer": optimizer, "loss": "l1", "epochs": 3, "seed": 1}
    job = cluster.wait(cluster.submit(spec))
    assert all(epoch["loss"] is not None for epoch in job["losses"])
    assert (job["status"], job["error"]["code"]) == ("failed", "diverged")


def test_a_dataset_that_cannot_be_fetched_says_where_to_put_it(cluster):
    root = cluster.workers[0].settings["datasets_dir"]
    for name, hint in {"mnist": f"{root}/MNIST/raw", "cifar10": "cifar-10-python.tar.gz"}.items():
        job = cluster.wait(cluster.submit({"dataset": name} | on("ddp", 2)))
        assert (job["error"]["code"], job["attempt"]) == ("dataset_unavailable", 1)
        assert hint in job["error"]["message"]
