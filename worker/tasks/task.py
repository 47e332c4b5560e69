"""The shapes in which data reaches the training loop."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from trainport.card import ArrayInputs, Card, ImageInputs, Label
from trainport.spec import ResolvedSpec
from worker.training.hardware import Hardware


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


class Source(ABC):
    """Samples that can be loaded a piece at a time, with tensor operations alone."""

    def __init__(self, targets: Tensor, hardware: Hardware) -> None:
        self.targets = targets
        """On the CPU: class indices, or numbers."""
        self._targets = Store(targets, hardware)

    def load(self, indices: Tensor, *, training: bool) -> tuple[tuple[Tensor, ...], Tensor]:
        """The model's arguments and the targets, on the device. `indices` are on the CPU."""
        return self.inputs(indices, training=training), self._targets.take(indices)

    @abstractmethod
    def inputs(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        """Random draws come from torch's global generators, which are seeded for each piece."""


class ArraySource(Source):
    def __init__(self, inputs: Tensor, targets: Tensor, hardware: Hardware) -> None:
        super().__init__(targets, hardware)
        self._inputs = Store(inputs, hardware)

    def inputs(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        return (self._inputs.take(indices).float(),)


@dataclass(frozen=True)
class Subset:
    source: Source
    rows: Tensor


@dataclass(frozen=True)
class Task:
    card: Card
    train: Subset
    validation: Subset | None


def make_card(
    spec: ResolvedSpec, inputs: ArrayInputs | ImageInputs, classes: list[Label] | None
) -> Card:
    outputs = len(classes) if classes and spec.loss.name == "cross_entropy" else 1
    return Card(model=spec.model, task=spec.task, inputs=inputs, outputs=outputs, classes=classes)
