"""The shapes in which data reaches the training loop."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainport.metadata import ModelMetadata
from trainport_worker.runtime.hardware import Hardware


def mapped(path: Path) -> Tensor:
    """An `.npy` file as a tensor whose pages all ranks share."""
    # Copy-on-write, only because torch has no read-only tensors.
    return torch.from_numpy(np.load(path, mmap_mode="c"))


class Store:
    """A tensor with a row for each sample. It lives on the device if there is room."""

    def __init__(self, rows: Tensor, hardware: Hardware) -> None:
        self._hardware = hardware
        self._resident = hardware.has_room_for(rows)
        self._rows = rows.to(hardware.device) if self._resident else rows

    def take(self, indices: Tensor) -> Tensor:
        if self._resident:
            return self._rows.index_select(0, self._hardware.upload(indices))
        return self._hardware.upload(self._rows.index_select(0, indices))


class Feed(ABC):
    """Makes a model's arguments for some rows at once, in training and in prediction alike."""

    reads_ahead = False

    @abstractmethod
    def take(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        """`indices` are on the CPU, and the result is on the device.

        Random draws come from torch's global generators, which are seeded for each piece.
        """

    def expect(self, indices: Tensor) -> None:  # noqa: B027
        """For a feed that `reads_ahead`: these rows will soon be taken."""


class Source(ABC):
    """Rows as the loop takes them: a model's arguments, and the targets."""

    reads_ahead = False
    epoch = 1
    """The epoch that is being trained."""

    @property
    @abstractmethod
    def targets(self) -> Tensor:
        """Of all rows, on the CPU: class indices, or numbers."""

    @abstractmethod
    def load(self, indices: Tensor, *, training: bool) -> tuple[tuple[Tensor, ...], Any]:
        """`indices` are on the CPU, and the result is on the device."""

    @abstractmethod
    def expect(self, indices: Tensor) -> None:
        """For a source that `reads_ahead`: these rows will soon be trained on."""


class FeedSource(Source):
    def __init__(self, feed: Feed, targets: Tensor, hardware: Hardware) -> None:
        self.reads_ahead = feed.reads_ahead
        self._feed = feed
        self._cpu_targets = targets
        self._targets = Store(targets, hardware)

    @property
    def targets(self) -> Tensor:
        return self._cpu_targets

    def load(self, indices: Tensor, *, training: bool) -> tuple[tuple[Tensor, ...], Tensor]:
        return self._feed.take(indices, training=training), self._targets.take(indices)

    def expect(self, indices: Tensor) -> None:
        self._feed.expect(indices)


@dataclass(frozen=True)
class Subset:
    source: Source
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class Task:
    metadata: ModelMetadata
    train: Subset
    validation: Subset | None
