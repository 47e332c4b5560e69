"""Varied `deterministic` jobs, each a few seconds long."""

from tests.support.cluster import on

MOST_DEVICES = 3


def placed_on(devices, *, sharded):
    """A job stays sharded or unsharded, since its bits are the same only then."""
    return on("fsdp" if sharded else "single" if devices == 1 else "ddp", devices)


def draw_job(random, number):
    """Every third job is convolutional and every second sharded, so a short run has them too."""
    spec = _images(random) if number % 3 == 1 else _rows(random)
    spec |= placed_on(random.randint(1, MOST_DEVICES), sharded=number % 2 == 0) | {
        "name": f"chaos-{number}",
        "optimizer": random.choice(
            [
                {"name": "adam", "lr": 0.003},
                {"name": "adamw", "lr": 0.003},
                {"name": "sgd", "lr": 0.02, "momentum": 0.9, "weight_decay": 0.001},
            ]
        ),
        "schedule": random.choice(
            ["constant", "one_cycle", "step", {"name": "cosine", "warmup_steps": 10}]
        ),
        "max_grad_norm": random.choice([None, 1.0]),
        "early_stopping": random.choice([None, {"metric": "val_accuracy", "patience": 4}]),
        "seed": random.getrandbits(32),
        "deterministic": True,
        "checkpoint_every_seconds": 0.3,
        "max_attempts": 1000,
        "tags": ["spy:dawdle"],
    }
    return spec


def calm_twin(spec):
    """The same job on one device, at full speed and with no checkpoint on the way."""
    placed = placed_on(1, sharded=spec["parallel"]["strategy"] == "fsdp")
    return spec | placed | {"tags": [], "checkpoint_every_seconds": 1e6}


def _rows(random):
    return {
        "model": {"name": "mlp", "hidden": [128, 64], "dropout": 0.2, "batch_norm": True},
        "dataset": {
            "name": "synthetic",
            "samples": random.randint(300, 400),
            "features": 40,
            "classes": random.randint(2, 5),
            "validation": 0.2,
        },
        "batch_size": random.choice([24, 32]),
        "epochs": random.randint(8, 12),
    }


def _images(random):
    return {
        "model": "small_cnn",
        "dataset": {
            "name": "fashion_mnist",
            "limit": random.randint(100, 130),
            "image_size": 12,
            "augment": True,
        },
        "batch_size": 16,
        "epochs": random.randint(6, 8),
    }
