"""What `throughput` trains, and its data in a form for each side."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision import datasets

from benchmarks.harness import Bench, CannotRun, upload_dataset
from tests.support.cluster import Cluster


@dataclass(frozen=True)
class Work:
    model: str | dict[str, Any]
    data: str
    batch_size: int
    steps: int
    """In an epoch. A trial takes us about four seconds on two cores."""
    epochs: int
    lr: float
    target: float
    """Times the fastest peer, on one device."""
    precision: str = "fp32"


_MLP = {"name": "mlp", "hidden": [256, 128], "dropout": 0, "batch_norm": False}
WORKS = {
    "mlp": Work(_MLP, "fashion_mnist", 128, steps=468, epochs=2, lr=0.01, target=3),
    "small_cnn": Work("small_cnn", "fashion_mnist", 128, steps=60, epochs=2, lr=0.01, target=1.3),
    "small_cnn_auto": Work(
        "small_cnn", "fashion_mnist", 128, steps=60, epochs=2, lr=0.01, target=1.9, precision="auto"
    ),
    "convnet": Work("convnet", "cifar10", 32, steps=30, epochs=2, lr=0.01, target=1.2),
    "resnet18": Work("resnet18", "cifar10", 64, steps=12, epochs=2, lr=0.003, target=1.2),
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
    if bench.cifar10:
        upload = upload_dataset(cluster, bench.cifar10)
        return Data({"id": upload["id"]} | options, *_decode(bench.cifar10))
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
