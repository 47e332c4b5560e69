"""torchvision's datasets: downloaded and decoded once into the cache, then memory-mapped."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from filelock import FileLock

from trainport.catalogue import IMAGE_SETS
from trainport.metadata import ImageInputs, Label
from trainport_worker.data.dataset import FeedDataset, Store, Subset, mapped
from trainport_worker.data.pixels import Augmentation, PixelFeed, image_inputs
from trainport_worker.data.source import Data, DataSource
from trainport_worker.data.split import split_rows
from trainport_worker.runtime.errors import JobFailure, bounded_silence, is_disk_full

_CACHE_VERSION = 1
_ROWS_FOR_STATISTICS = 10_000


class ImageSets(DataSource):
    names = IMAGE_SETS.keys()

    def load(self) -> Data:
        asked, name = self.spec.dataset, str(self.spec.dataset.name)
        mean, std = np.load(self._cached("train", "statistics")).tolist()
        inputs = image_inputs(self.context, mean, std, stored_size=IMAGE_SETS[name].image_size)
        dataset = self._dataset("train", inputs)
        train, validation = (
            Subset(dataset, rows) for rows in split_rows(dataset.targets, self.spec)
        )
        if asked.validation == "held_out":
            test = self._dataset("test", inputs)
            validation = Subset(test, torch.arange(len(test.targets)))
        classes: list[Label] = list(range(IMAGE_SETS[name].classes))
        return Data(inputs, train, validation, str(self.spec.task), classes)

    def _dataset(self, part: str, inputs: ImageInputs) -> FeedDataset:
        hardware = self.context.hardware
        pixels = Store(mapped(self._cached(part, "pixels")), hardware)
        feed = PixelFeed(pixels.take, inputs, hardware, Augmentation.of(self.spec))
        return FeedDataset(feed, mapped(self._cached(part, "labels")), hardware)

    def _cached(self, part: str, array: str) -> Path:
        request, name = self.context.request, str(self.spec.dataset.name)

        def write(path: Path) -> None:
            # One process at a time, as torchvision downloads and unpacks in place.
            with FileLock(request.cache.folder.with_name(f"{name}.lock")):
                decoded = _decode(name, request.datasets_dir, part)[array]
            request.cache.make_room(decoded.nbytes)
            with path.open("wb") as file:
                np.save(file, decoded)

        origin = hashlib.sha256(bytes(request.datasets_dir)).hexdigest()[:12]
        return request.cache.obtain(f"{name}-{origin}-{part}-{array}-v{_CACHE_VERSION}", 0, write)


@lru_cache(maxsize=1)
def _decode(name: str, root: Path, part: str) -> dict[str, np.ndarray]:
    dataset = fetch(name, root, train=part == "train")
    pixels = np.asarray(dataset.data)
    pixels = np.ascontiguousarray(pixels.reshape(*pixels.shape[:3], -1))
    sample = pixels[:_ROWS_FOR_STATISTICS].reshape(-1, pixels.shape[-1]) / 255
    return {
        "pixels": pixels,
        "labels": np.asarray(dataset.targets, dtype=np.int64),
        "statistics": np.stack([sample.mean(0), sample.std(0)]).round(4),
    }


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
