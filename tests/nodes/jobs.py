"""A job whose weights would betray any slip in a resume."""

EXACT_JOB = {
    "model": {"name": "mlp", "hidden": [16], "dropout": 0.2, "batch_norm": True},
    "dataset": {"name": "synthetic", "samples": 240, "features": 6, "classes": 3},
    "optimizer": "adam",
    "batch_size": 12,
    "micro_batch_size": 4,
    "epochs": 6,
    "seed": 1,
    "deterministic": True,
    "checkpoint_every_seconds": 0.1,
}
SLOWLY = {"tags": ["spy:dawdle"]}


def end_reasons(job):
    return [attempt["end_reason"] for attempt in job["attempts"]]


def last_weights(cluster, job):
    assert job["status"] == "succeeded", job["error"]
    return cluster.artifact(job["id"], "last.safetensors")
