import json
from contextlib import suppress

import pytest
import torch

from tests.support.cluster import ENDLESS_JOB, TINY_JOB, on, wait_until
from tests.support.plain_loop import assert_matches_plain_loop, assert_same_result, weights_of

CONVOLUTIONAL = {
    # torchvision's smallest model with convolutions and dropout.
    "model": "squeezenet1_1",
    "dataset": {"name": "fashion_mnist", "limit": 26, "augment": True},
    "optimizer": {"name": "adam", "lr": 0.002},
    "schedule": {"name": "cosine", "warmup_steps": 3},
    "early_stopping": {"patience": 2},
    "deterministic": True,
    "batch_size": 12,
    "micro_batch_size": 4,
    "epochs": 12,
    "seed": 1,
}
WITH_BATCH_NORM = CONVOLUTIONAL | {"model": "small_cnn", "epochs": 4, "early_stopping": None}
# Not the convolutions, which take seconds a step in fp16 on most CPUs.
WITH_SCALER = WITH_BATCH_NORM | {
    "model": {"name": "mlp", "hidden": [32], "batch_norm": True, "dropout": 0.2},
    "precision": "fp16",
}
SLOW_MLP = {
    "model": {"name": "mlp", "hidden": [16]},
    "dataset": {"name": "synthetic", "samples": 100, "features": 6, "classes": 3},
    "optimizer": {"name": "sgd", "lr": 0.03, "momentum": 0.9},
    "batch_size": 10,
    "micro_batch_size": 1,
    "epochs": 3,
    "seed": 1,
    "tags": ["spy:dawdle"],
}


def pause_after(cluster, job_id, step):
    wait_until(lambda: cluster.job(job_id)["progress"]["step"] > step, f"step {step}")
    cluster.call("POST", f"/v1/jobs/{job_id}/pause")
    return cluster.wait(job_id)


def resume(cluster, job_id, **changes):
    cluster.call("POST", f"/v1/jobs/{job_id}/resume", json=changes)


def result(cluster, job):
    """All that must be identical, with the files as bytes."""
    keys = ("epoch", "loss", "val_loss", "metrics", "lr", "samples")
    return (
        [{key: epoch[key] for key in keys} for epoch in cluster.metrics(job["id"])],
        job["best"]["epoch"],
        cluster.artifact(job["id"], "model.safetensors"),
        cluster.artifact(job["id"], "last.safetensors"),
    )


@pytest.mark.parametrize("spec", [WITH_BATCH_NORM, WITH_SCALER], ids=["cnn", "fp16"])
def test_deterministic_weights_are_identical_on_any_number_of_ranks(cluster, spec):
    alone = result(cluster, cluster.run(spec))
    for devices in (2, 3):
        assert result(cluster, cluster.run(spec | on("ddp", devices))) == alone


def test_a_deterministic_job_is_identical_after_pauses_and_moves(cluster):
    calm = cluster.run(CONVOLUTIONAL)
    assert calm["losses"][-1]["epoch"] < CONVOLUTIONAL["epochs"], "it should stop early"
    job_id = cluster.submit(CONVOLUTIONAL | on("ddp", 2) | {"tags": ["spy:dawdle"]})
    job, pauses = cluster.job(job_id), 0
    while (job := pause_after(cluster, job_id, job["progress"]["step"]))["status"] == "paused":
        pauses += 1
        resume(cluster, job_id, **(on("single", 1) if pauses % 2 else on("ddp", 3)))
        if job["progress"]["step"] == calm["progress"]["step"]:
            job = cluster.wait(job_id)
            break
    assert pauses >= 1
    assert job["status"] == "succeeded"
    assert result(cluster, job) == result(cluster, calm)


def test_a_pause_within_an_epoch_loses_no_step(cluster):
    job_id = cluster.submit(SLOW_MLP)
    paused = pause_after(cluster, job_id, 0)
    assert paused["status"] == "paused"
    assert 0 < paused["checkpoint"]["step"] == paused["progress"]["step"] < 30
    resume(cluster, job_id, **on("ddp", 3))
    job = cluster.wait(job_id)
    assert [attempt["end_reason"] for attempt in job["attempts"]] == ["paused", "succeeded"]
    events = cluster.events(job_id)
    assert [event["data"]["epoch"] for event in events if event["type"] == "epoch"] == [1, 2, 3]
    assert_matches_plain_loop(cluster, job)


@pytest.mark.parametrize("spec", [WITH_BATCH_NORM, WITH_SCALER], ids=["cnn", "fp16"])
def test_more_epochs_give_what_a_longer_job_would_have(cluster, spec):
    """Adam's state must follow the channels-last layout of the weights, and the scaler go on."""
    spec = spec | {"schedule": "constant", "epochs": 2}
    job_id = cluster.run(spec | {"epochs": 1})["id"]
    resume(cluster, job_id, epochs=2)
    assert result(cluster, cluster.wait(job_id)) == result(cluster, cluster.run(spec))


def test_more_epochs_renew_the_patience_of_a_job_that_stopped_early(cluster):
    frozen = {"optimizer": {"name": "sgd", "lr": 0}, "shuffle": False, "epochs": 10}
    job = cluster.run(TINY_JOB | frozen | {"early_stopping": {"metric": "loss", "patience": 2}})
    assert len(job["losses"]) == 3
    resume(cluster, job["id"], epochs=20)
    assert len(cluster.wait(job["id"])["losses"]) == 5


def stored_file(cluster, size):
    """The newest of this size. The service may be removing others meanwhile."""
    found = {}
    for path in cluster.data_dir.glob("files/*/*"):
        with suppress(FileNotFoundError):
            if (facts := path.stat()).st_size == size:
                found[facts.st_mtime_ns] = path
    return found[max(found)]


def test_a_damaged_checkpoint_falls_back_to_the_one_before(cluster):
    spec = TINY_JOB | {"seed": 1, "epochs": 6}
    job_id = cluster.run(spec | {"epochs": 2})["id"]
    resume(cluster, job_id, epochs=4)
    newest = stored_file(cluster, cluster.wait(job_id)["checkpoint"]["size_bytes"])
    content = newest.read_bytes()
    newest.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    resume(cluster, job_id, epochs=6)
    job = cluster.wait(job_id)
    assert [warning["code"] for warning in job["warnings"]] == ["checkpoint_damaged"]
    assert "from step 2" in cluster.logs(job_id).splitlines()[-1]
    assert_same_result(cluster, job, cluster.run(spec))


def test_a_timeout_keeps_the_progress(cluster):
    job = cluster.wait(cluster.submit(ENDLESS_JOB | {"timeout_seconds": 2}))
    assert (job["status"], job["error"]["code"]) == ("failed", "timeout")
    resume(cluster, job["id"])
    again = cluster.wait(job["id"])
    assert again["error"]["code"] == "timeout"
    assert again["checkpoint"]["step"] > job["checkpoint"]["step"] > 0
    assert torch.isfinite(weights_of(cluster, again)["weight"]).all()
    assert json.loads(cluster.artifact(job["id"], "model.json"))["job_id"] == job["id"]


def test_a_resume_keeps_what_it_does_not_name(cluster):
    job = cluster.run(TINY_JOB | on("dp", 2, workers=["worker"], accelerator="cpu"))
    changes = {"parallel": {"devices": 3}, "epochs": 4, "micro_batch_size": 30}
    cluster.call("POST", f"/v1/jobs/{job['id']}/resume", json=changes)
    spec = cluster.wait(job["id"])["spec"]
    assert spec["parallel"] == job["spec"]["parallel"] | {"devices": 3}
    assert spec["micro_batch_size"] == 30


def test_deterministic_fp16_outlasts_a_rank_without_a_micro_batch(cluster):
    spec = TINY_JOB | {"batch_size": 4, "deterministic": True, "precision": "fp16", "seed": 1}
    spread, alone = cluster.run(spec | on("ddp", 3)), cluster.run(spec)
    assert spread["spec"]["micro_batch_size"] == 2
    assert weights_of(cluster, spread)["weight"].equal(weights_of(cluster, alone)["weight"])
    assert spread["losses"][-1]["loss"] < spread["losses"][0]["loss"] / 2
