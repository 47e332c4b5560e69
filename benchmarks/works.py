"""What `throughput` trains, and its data in a form for each side."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision import datasets

from benchmarks import generated
from benchmarks.harness import Bench, CannotRun, upload_dataset
from benchmarks.machine import accelerator_for
from tests.support.cluster import Cluster, on


@dataclass(frozen=True)
class Work:
    model: str | dict[str, Any]
    data: str
    batch_size: int
    steps: int
    """In an epoch, which takes a peer a few seconds on two cores."""
    gpu_steps: int
    """Enough that a DataLoader's pause between epochs is a small part."""
    loader_target: float
    """Times the best peer with a DataLoader, on one device."""
    lr: float = 0.01
    targets: tuple[float | None, float | None] = (None, None)
    """Times the fastest peer, on one device and under `ddp`."""
    precision: str | None = None

    def rows(self, bench: Bench, ranks: int) -> int:
        """In an epoch."""
        steps = self.gpu_steps if accelerator_for(ranks) == "cuda" else self.steps
        return self.batch_size * bench.size(steps, 2)

    def job(self, dataset: dict[str, Any], ranks: int, epochs: int) -> dict[str, Any]:
        job = on("ddp" if ranks > 1 else "single", ranks) | {
            "model": self.model,
            "dataset": dataset | {"validation": 0},
            "optimizer": {"name": "sgd", "lr": self.lr, "momentum": 0.9},
            "schedule": "constant",
            "batch_size": self.batch_size,
            "epochs": epochs,
            "seed": 0,
        }
        return job | ({"precision": self.precision} if self.precision else {})


_MLP = {"name": "mlp", "hidden": [256, 128], "dropout": 0, "batch_norm": False}
WORKS = {
    "mlp": Work(_MLP, "fashion_mnist", 128, steps=234, gpu_steps=468, loader_target=3),
    "small_cnn": Work(
        "small_cnn", "fashion_mnist", 128, steps=40, gpu_steps=468, loader_target=1.3
    ),
    "small_cnn_auto": Work(
        "small_cnn",
        "fashion_mnist",
        128,
        steps=40,
        gpu_steps=468,
        loader_target=1.9,
        precision="auto",
    ),
    "convnet": Work(
        "convnet", "cifar10", 32, steps=20, gpu_steps=400, loader_target=1.2, targets=(1.1, 1.0)
    ),
    "resnet18": Work(
        "resnet18", "cifar10", 64, steps=10, gpu_steps=200, loader_target=1.2, lr=0.003
    ),
}


@dataclass(frozen=True)
class Data:
    ours: dict[str, Any]
    """A job's `dataset`."""
    pixels: np.ndarray
    labels: np.ndarray

    def write_sample(self, path: Path, rows: int) -> Path:
        if rows > len(self.labels):
            raise CannotRun(f"{rows:,} images are needed, and there are {len(self.labels):,}.")
        picks = np.random.default_rng(0).permutation(len(self.labels))[:rows]
        np.savez(path, pixels=self.pixels[picks], labels=self.labels[picks])
        return path


def load(name: str, bench: Bench, cluster: Cluster) -> Data | None:
    """None for CIFAR-10 if it is not there. Nothing is downloaded."""
    if name == "fashion_mnist":
        found = datasets.FashionMNIST(bench.fashion_mnist())
        return Data({"name": name}, found.data.numpy(), found.targets.numpy())
    options = {"augment": True, "image_size": 32}
    archive = bench.cifar10
    if bench.generated:
        most = max(work.batch_size * work.gpu_steps for work in WORKS.values() if work.data == name)
        archive = generated.write_cifar10(bench.folder / "cifar10.zip", bench.size(most, 200))
    if archive:
        upload = upload_dataset(cluster, archive)
        return Data({"id": upload["id"]} | options, *_decode(archive))
    if bench.datasets_dir and (bench.datasets_dir / datasets.CIFAR10.base_folder).exists():
        found = datasets.CIFAR10(bench.datasets_dir)
        return Data({"name": name} | options, found.data, np.array(found.targets))
    return None


def _decode(archive: Path) -> tuple[np.ndarray, np.ndarray]:
    with zipfile.ZipFile(archive) as packed:
        names = [name for name in packed.namelist() if name.endswith((".jpg", ".jpeg", ".png"))]
        images = [Image.open(io.BytesIO(packed.read(name))).convert("RGB") for name in names]
    _, labels = np.unique([Path(name).parent.name for name in names], return_inverse=True)
    return np.stack(images), labels
