"""Rows by index, as the training loop takes them."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.seeds import generator

Begun = TypeVar("Begun")
_TARGETS_AT_ONCE = 2**14


class TokenCounts(NamedTuple):
    all: int
    scored: int


class Batch(NamedTuple):
    inputs: tuple[Tensor, ...]
    """The model's arguments."""
    targets: Any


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

    epoch = 1
    """See `Dataset.epoch`."""

    @abstractmethod
    def take(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        """`indices` are on the CPU, and the result is on the device.

        Random draws come from torch's global generators, which are seeded for each micro-batch.
        """

    def prefetch(self, upcoming: Iterator[Tensor], *, training: bool) -> None:  # noqa: B027
        """See `Dataset.prefetch`."""

    def sizes(self, micro_batches: Tensor) -> Tensor | None:
        """See `Dataset.sizes`."""
        return None


class Dataset(ABC):
    """Like torch's map-style datasets, but indexed a micro-batch at a time."""

    epoch = 1
    """The epoch that is being trained."""
    step = 0
    """The optimizer steps taken so far."""

    @property
    @abstractmethod
    def targets(self) -> Tensor:
        """Of all rows, on the CPU: class indices, or numbers."""

    @abstractmethod
    def load(self, indices: Tensor, *, training: bool) -> Batch:
        """`indices` are on the CPU, and the result is on the device."""

    @abstractmethod
    def prefetch(self, upcoming: Iterator[Tensor], *, training: bool) -> None:
        """These will be loaded next, in this order. A slow dataset may begin on some of them."""

    def targets_of(self, indices: Tensor) -> Tensor:
        return self.targets[indices]

    def count_tokens(self, indices: Tensor) -> TokenCounts | None:
        """None unless the rows are text for a language model."""
        return None

    def sizes(self, micro_batches: Tensor) -> Tensor | None:
        """For each line of indices, a number that grows with its memory. None if all are alike."""
        return None


class FeedDataset(Dataset):
    def __init__(self, feed: Feed, targets: Tensor, hardware: Hardware) -> None:
        self._feed = feed
        self.first_feed = feed
        """It still gives the rows themselves once the model is fed their features."""
        self._hardware = hardware
        self._cpu_targets = targets

    @property
    def targets(self) -> Tensor:
        return self._cpu_targets

    def replace_feed(self, feed: Feed) -> None:
        self._feed = feed

    def replace_targets(self, targets: Tensor) -> None:
        """For a task that learns them in another form. Call it before the first `load`."""
        self._cpu_targets = targets

    def load(self, indices: Tensor, *, training: bool) -> Batch:
        self._feed.epoch = self.epoch
        return Batch(self._feed.take(indices, training=training), self._targets.take(indices))

    def prefetch(self, upcoming: Iterator[Tensor], *, training: bool) -> None:
        self._feed.prefetch(upcoming, training=training)

    def sizes(self, micro_batches: Tensor) -> Tensor | None:
        return self._feed.sizes(micro_batches)

    @cached_property
    def _targets(self) -> Store:
        return Store(self._cpu_targets, self._hardware)


class ReadAhead(Generic[Begun]):
    """Keeps up to `depth` of the upcoming micro-batches under way."""

    def __init__(self, begin: Callable[[list[int]], Begun], depth: int) -> None:
        self._begin = begin
        self._depth = depth
        self._upcoming: Iterator[Tensor] = iter(())
        self._begun: deque[tuple[list[int], Begun]] = deque()

    def plan(self, upcoming: Iterator[Tensor]) -> None:
        self._upcoming = upcoming
        self._begun.clear()
        self._top_up()

    def take(self, indices: Tensor) -> Begun:
        """Rows that were not planned are begun now."""
        rows = indices.tolist()
        if not self._begun or self._begun[0][0] != rows:
            return self._begin(rows)
        _, begun = self._begun.popleft()
        self._top_up()
        return begun

    def _top_up(self) -> None:
        for indices in islice(self._upcoming, self._depth - len(self._begun)):
            rows = indices.tolist()
            self._begun.append((rows, self._begin(rows)))


@dataclass(frozen=True)
class Subset:
    dataset: Dataset
    indices: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    def sample(self, count: int) -> "Subset":
        """At most so many of the rows, and always the same ones."""
        order = torch.randperm(len(self), generator=generator(0, "sample"))
        return Subset(self.dataset, self.indices[order[:count]])

    def targets(self) -> Iterator[Tensor]:
        """On the CPU, some rows at a time."""
        for indices in self.indices.split(_TARGETS_AT_ONCE):
            yield self.dataset.targets_of(indices)
