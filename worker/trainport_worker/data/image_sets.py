"""torchvision's datasets: downloaded and decoded once per worker, then memory-mapped."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from filelock import FileLock

from trainport.catalogue import IMAGE_SETS
from trainport.files import atomic
from trainport_worker.data.context import Context
from trainport_worker.data.pixels import PixelFeed, image_inputs
from trainport_worker.data.source import FeedSource, Source, Store, Subset, Task, mapped
from trainport_worker.data.split import split_rows
from trainport_worker.runtime.errors import JobFailure, bounded_silence, is_disk_full

_CACHE_VERSION = 1
_ROWS_FOR_STATISTICS = 10_000


def load(context: Context) -> Task:
    request, dataset, hardware = context.request, context.spec.dataset, context.hardware
    name = str(dataset.name)
    folder = _decoded(name, request.datasets_dir, request.cache.folder.parent)
    mean, std = np.load(folder / "statistics.npy").tolist()
    inputs = image_inputs(context, mean, std, stored_size=IMAGE_SETS[name].image_size)

    def source(part: str) -> Source:
        pixels = Store(mapped(folder / f"{part}-pixels.npy"), hardware)
        # A mirrored digit is not that digit.
        augmented, mirror = bool(dataset.augment), name != "mnist"
        feed = PixelFeed(pixels.take, inputs, hardware, augmented=augmented, mirror=mirror)
        return FeedSource(feed, mapped(folder / f"{part}-labels.npy"), hardware)

    training = source("train")
    train_rows, validation_rows = split_rows(training.targets, context.spec)
    validation = Subset(training, validation_rows)
    if dataset.validation == "held_out":
        test = source("test")
        validation = Subset(test, torch.arange(len(test.targets)))
    metadata = context.metadata(inputs, list(range(IMAGE_SETS[name].classes)))
    return Task(metadata, Subset(training, train_rows), validation or None)


def _decoded(name: str, root: Path, cache_dir: Path) -> Path:
    origin = hashlib.sha256(bytes(root)).hexdigest()[:12]
    folder = cache_dir / "image-sets" / f"{name}-{origin}-v{_CACHE_VERSION}"
    # Written last, so it also marks the folder as whole.
    statistics = folder / "statistics.npy"
    if not statistics.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not statistics.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                _decode(name, root, folder)
    return folder


def _decode(name: str, root: Path, folder: Path) -> None:
    for part in ("test", "train"):
        dataset = fetch(name, root, train=part == "train")
        pixels = np.asarray(dataset.data)
        pixels = np.ascontiguousarray(pixels.reshape(*pixels.shape[:3], -1))
        _save(folder / f"{part}-pixels.npy", pixels)
        _save(folder / f"{part}-labels.npy", np.asarray(dataset.targets, dtype=np.int64))
    sample = pixels[:_ROWS_FOR_STATISTICS].reshape(-1, pixels.shape[-1]) / 255
    _save(folder / "statistics.npy", np.stack([sample.mean(0), sample.std(0)]).round(4))


def _save(path: Path, array: np.ndarray) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        np.save(file, array)


def fetch(name: str, root: Path, *, train: bool) -> Any:
    dataset_class = getattr(torchvision.datasets, IMAGE_SETS[name].torchvision_class)
    try:
        with bounded_silence():
            return dataset_class(root, train=train, download=True)
    except Exception as error:
        if is_disk_full(error) or isinstance(error, MemoryError):
            raise
        raise JobFailure(
            "dataset_unavailable",
            f"The worker could not read or download {name}. {_where_to_put(dataset_class, root)}, "
            "or start the worker with --datasets-dir at a torchvision root that has them. "
            f"Then resume the job. The cause: {' '.join(str(error).split())}",
        ) from error


def _where_to_put(dataset_class: Any, root: Path) -> str:
    if issubclass(dataset_class, torchvision.datasets.MNIST):
        files = ", ".join(name.removesuffix(".gz") for name, _ in dataset_class.resources)
        return f"Put its unpacked files ({files}) in {root / dataset_class.__name__ / 'raw'}"
    return f"Put {dataset_class.filename}, from {dataset_class.url}, in {root}"
