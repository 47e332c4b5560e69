"""The losses, as sums over rows, so that pieces of any size add up to the whole batch's."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from trainport.defaults.loss import LOSSES
from trainport.metadata import ModelMetadata
from trainport.spec import LossSpec
from trainport_worker.data.source import Source, Task
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.tasks.metrics import classification_metrics, regression_metrics


class Objective(ABC):
    has_metrics = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def loss_sum(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def summarize(self, outputs: Tensor) -> Tensor:
        """The one number for each row that the metrics need."""

    @abstractmethod
    def metrics(self, summaries: Tensor, targets: Tensor) -> dict[str, float]: ...

    def weight(self, source: Source, rows: Tensor) -> float:
        """What the loss sum of these rows is divided by. It needs only the CPU."""
        return len(rows)


class Regression(Objective):
    def __init__(self, name: str, target_std: float, device: torch.device) -> None:
        super().__init__(device)
        self._name = name
        self._target_std = target_std

    def loss_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Reshaped, since broadcasting would compare every output with every target.
        outputs, targets = outputs.reshape(targets.shape), targets.float()
        if self._name == "huber":
            return F.huber_loss(outputs, targets, reduction="sum")
        loss = F.l1_loss if self._name == "l1" else F.mse_loss
        return loss(outputs, targets, reduction="sum")

    def summarize(self, outputs: Tensor) -> Tensor:
        return outputs.flatten()

    def metrics(self, summaries: Tensor, targets: Tensor) -> dict[str, float]:
        errors = regression_metrics(summaries, targets)
        return {name: error * self._target_std for name, error in errors.items()}


class BinaryCrossEntropy(Objective):
    def loss_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = outputs.reshape(targets.shape)
        return F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum")

    def summarize(self, outputs: Tensor) -> Tensor:
        return outputs.flatten()

    def metrics(self, summaries: Tensor, targets: Tensor) -> dict[str, float]:
        return classification_metrics(summaries, targets, classes=2)


class CrossEntropy(Objective):
    def __init__(
        self, classes: int, weights: Tensor | None, smoothing: float, device: torch.device
    ) -> None:
        super().__init__(device)
        self._classes = classes
        self._cpu_weights = weights
        self._weights = None if weights is None else weights.to(device)
        self._smoothing = smoothing

    def loss_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(
            outputs,
            targets.flatten().long(),
            self._weights,
            reduction="sum",
            label_smoothing=self._smoothing,
        )

    def summarize(self, outputs: Tensor) -> Tensor:
        if self._classes == 2:
            return outputs.select(1, 1) - outputs.select(1, 0)
        return outputs.argmax(1)

    def metrics(self, summaries: Tensor, targets: Tensor) -> dict[str, float]:
        return classification_metrics(summaries, targets, self._classes)

    def weight(self, source: Source, rows: Tensor) -> float:
        if self._cpu_weights is None:
            return len(rows)
        return self._cpu_weights[source.targets[rows]].sum(dtype=torch.float64).item()


def build_objective(loss: LossSpec, task: Task, hardware: Hardware) -> Objective:
    name = loss.name or LOSSES[task.metadata.task][0]
    if name == "cross_entropy":
        weights, smoothing = _class_weights(loss, task), loss.label_smoothing or 0.0
        return CrossEntropy(task.metadata.outputs, weights, smoothing, hardware.device)
    if name == "binary_cross_entropy":
        return BinaryCrossEntropy(hardware.device)
    return Regression(name, task.metadata.target.std, hardware.device)


def scorer_for(metadata: ModelMetadata, device: torch.device) -> Objective:
    """One whose metrics suit a model's outputs, whatever it was trained to minimise."""
    if metadata.classes is None:
        return Regression("mse", metadata.target.std, device)
    if metadata.outputs == 1:
        return BinaryCrossEntropy(device)
    return CrossEntropy(metadata.outputs, None, 0.0, device)


def _class_weights(loss: LossSpec, task: Task) -> Tensor | None:
    weights, classes = loss.class_weights, task.metadata.classes or []
    if weights is None:
        return None
    if weights == "balanced":
        counts = task.train.source.targets[task.train.rows].bincount(minlength=len(classes))
        return len(task.train.rows) / (len(classes) * counts.clamp(min=1))
    if isinstance(weights, dict):
        return torch.tensor([weights.get(str(label), 1.0) for label in classes])
    return torch.tensor(weights)
