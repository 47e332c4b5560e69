"""Proves that a change leaves training as it was: `python -m tests.fingerprints FILE`.

It runs a seeded job for each task, model family and strategy. The first call records their losses,
metrics, predictions and a digest of their weights in FILE, and later calls compare with it. The
bits depend on the CPU and on torch, so a record is good only on the machine that made it.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from tests.support.cluster import Cluster, on
from tests.support.hub import repository, write_bert, write_vit
from tests.support.own_code import own
from tests.support.uploads import coloured_images, houses, predict, ratings, reviews, upload, zipped

# dp cannot be deterministic, but on a CPU two replicas add up in one way only.
STRATEGIES = {
    "single": {"deterministic": True},
    "ddp": on("ddp", 3) | {"deterministic": True},
    "ddp with buckets": on("ddp", 2),
    "dp": on("dp", 2),
}


class Sequences(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, row):
        tokens = torch.randint(7, (4,))
        return tokens, tokens.roll(1)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(7, 8), nn.Dropout(0.1), nn.Linear(8, 7))

    def forward(self, tokens):
        return self.layers(tokens)


class Pairs(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, row):
        values = torch.randn(3)
        return values, values[:2] * 2


def cubed(outputs, targets):
    return (outputs.flatten() - targets).abs() ** 3


def jobs(cluster):
    """For each name, a spec and some rows to predict for."""
    write_bert(repository(cluster, "bert"))
    write_vit(repository(cluster, "vit"))
    table = {"id": upload(cluster, houses(60))}
    texts = upload(cluster, reviews(40, ["good"], ["bad"], ["the", "film"], " "))
    text = {"id": texts, "target": "label", "text": "review"}
    rated = {"id": upload(cluster, ratings(8, 8)), "target": "stars", "user": "who", "item": "what"}
    photos = {"id": upload(cluster, zipped(coloured_images(8))), "augment": True}
    classes = {"name": "synthetic", "samples": 50, "features": 2, "classes": 2, "validation": 0.2}
    digits = {"name": "fashion_mnist", "limit": 24, "augment": True, "validation": 0.02}
    mlp = {"name": "mlp", "hidden": [8], "batch_norm": True, "dropout": 0.2}
    weighted = {"class_weights": "balanced", "label_smoothing": 0.1}
    house, numbers, words = houses(2, seed=1), [[0.5, -1]], ["the good film"]
    return {
        "regression": ({"dataset": table | {"target": "price"}, "max_grad_norm": 0.5}, house),
        "classification": ({"dataset": table | {"target": "grade"}, "loss": weighted}, house),
        "linear": ({"dataset": classes, "loss": "binary_cross_entropy"}, numbers),
        "mlp": ({"dataset": classes, "model": mlp, "precision": "fp16"}, numbers),
        "small_cnn": ({"dataset": photos, "schedule": "one_cycle"}, None),
        "convnet": ({"dataset": digits, "model": "convnet", "optimizer": "sgd"}, None),
        "torchvision": ({"dataset": digits, "model": "squeezenet1_1"}, None),
        "ngram_bag": ({"dataset": text}, words),
        "matrix_factorization": ({"dataset": rated}, [{"who": 100, "what": "item-1"}]),
        "bert": ({"dataset": text, "model": {"name": "huggingface", "repo": "tests/bert"}}, words),
        "vit": (
            {
                "dataset": photos,
                "model": {"name": "huggingface", "repo": "tests/vit", "freeze": True},
            },
            None,
        ),
        "own loss": ({"dataset": table | {"target": "area"}, "loss": own(cubed)}, house),
        "own sequences": ({"dataset": own(Sequences), "model": own(Tagger)}, [[1, 2, 3, 4]]),
        "own vectors": ({"dataset": own(Pairs), "model": "linear"}, [[1, 2, 3]]),
    }


def fingerprint(cluster, spec, rows):
    job = cluster.run({"epochs": 2, "batch_size": 12, "micro_batch_size": 4, "seed": 1} | spec)
    weights = cluster.artifact(job["id"], "last.safetensors")
    keys = ("loss", "val_loss", "metrics", "lr")
    return {
        "epochs": [{key: epoch[key] for key in keys} for epoch in cluster.metrics(job["id"])],
        "weights": hashlib.sha256(weights).hexdigest(),
        "predictions": rows and predict(cluster, job, rows),
    }


def main(path):
    found = {}
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, allow_code=True) as cluster:
        cluster.add_worker(allow_code=True, env={"OMP_WAIT_POLICY": "passive"})
        for name, (spec, rows) in jobs(cluster).items():
            for strategy, options in STRATEGIES.items():
                # Replicas are threads, which draw their dropout in no fixed order.
                if strategy != "dp" or name in ("regression", "classification", "small_cnn"):
                    asked = rows if strategy == "single" else None
                    found[f"{name}, {strategy}"] = fingerprint(cluster, spec | options, asked)
    if not path.exists():
        path.write_text(json.dumps(found, indent=1))
        print(f"Recorded {len(found)} runs in {path}.")
        return 0
    recorded = json.loads(path.read_text())
    changed = [name for name in recorded if found.get(name) != recorded[name]]
    for name in changed:
        print(f"{name}\n  was {recorded[name]}\n  is  {found.get(name)}")
    print(f"{len(recorded) - len(changed)} of {len(recorded)} runs are identical.")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
