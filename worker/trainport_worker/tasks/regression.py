"""One number for each row."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainport.metadata import ModelMetadata, TargetScale
from trainport_worker.data.dataset import FeedDataset
from trainport_worker.data.source import Data
from trainport_worker.runtime.context import Context
from trainport_worker.tasks.task import Task

LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
}

_MAX_SHIFT = 3
_MAX_STRETCH = 10
_EDGE = 0.1
_LONG_TAIL = 0.5
# JSON has no infinity.
_UNBOUNDED = sys.float_info.max


class Regression(Task):
    """An upload's targets are learnt in the units of `metadata.target`, and so is the loss."""

    names = ("regression",)

    def __init__(self, data: Data, context: Context) -> None:
        super().__init__(data, context)
        self.metadata.outputs = data.target_size
        if context.spec.dataset.id:
            targets = data.train.dataset.targets[data.train.indices]
            self.metadata.target = scale = _fit_scale(targets, context)
            for dataset in {data.train.dataset, data.validation.dataset}:
                assert isinstance(dataset, FeedDataset)
                dataset.replace_targets(((dataset.targets - scale.mean) / scale.std).float())

    def loss_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Reshaped, since broadcasting would compare every output with every target.
        outputs = outputs.reshape(targets.shape)
        return LOSSES[self.loss_name](outputs, targets.float(), reduction="sum")

    def summarize(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([outputs.flatten().float(), targets.flatten().float()], dim=1)

    def metrics(self, summaries: Tensor) -> dict[str, float]:
        errors, std = summaries[:, 0].double() - summaries[:, 1], self.metadata.target.std
        return {
            "val_rmse": errors.square().mean().sqrt().item() * std,
            "val_mae": errors.abs().mean().item() * std,
        }

    @staticmethod
    def predictions(outputs: Tensor, metadata: ModelMetadata) -> Iterator[dict[str, Any]]:
        """An input so extreme that the model overflows gets null."""
        scale = metadata.target
        values = outputs.double().flatten() * scale.std + scale.mean
        for value in values.clamp(*scale.bounds or (-math.inf, math.inf)).tolist():
            yield {"prediction": value if abs(value) < _UNBOUNDED else None}


def _fit_scale(targets: Tensor, context: Context) -> TargetScale:
    dataset, parent = context.spec.dataset, context.parent
    # Through NumPy, whose sums do not depend on the number of threads.
    values = targets.numpy()
    # A rating outside the scale that people rate on would be of no use.
    bounds = (values.min().item(), values.max().item()) if dataset.user else _walls(values)
    scale = TargetScale(bounds=bounds)
    if dataset.scale_target is not False:
        scale = TargetScale(mean=values.mean(), std=values.std() or 1, bounds=bounds)
    if parent is None or parent.task != context.spec.task or context.has_new_target:
        return scale
    if not _suits(parent.target, scale):
        return scale
    if bounds and parent.target.bounds:
        both = [*bounds, *parent.target.bounds]
        bounds = min(both), max(both)
    return parent.target.model_copy(update={"bounds": bounds})


def _walls(values: np.ndarray) -> tuple[float, float] | None:
    """The ends of the range that the values pile up against, or that face a long tail.

    A model's errors are as large there as in the tail, and would take it past what can occur.
    At any other end a prediction may go on beyond the training's range.
    """
    low, high = values.min().item(), values.max().item()
    edge = _EDGE * (high - low)
    # Well above what evenly spread values have in the last tenth of their range.
    piled = 1.5 * _EDGE + 3 * math.sqrt(_EDGE * (1 - _EDGE) / len(values))
    has_floor, has_ceiling = (np.mean(abs(values - end) <= edge) > piled for end in (low, high))
    skew = np.mean(((values - values.mean()) / (values.std() or 1)) ** 3)
    # Twice the standard error of a bell curve's skewness.
    if abs(skew) > max(_LONG_TAIL, 2 * math.sqrt(6 / len(values))):
        has_floor, has_ceiling = has_floor or skew > 0, has_ceiling or skew < 0
    if not (has_floor or has_ceiling):
        return None
    return low if has_floor else -_UNBOUNDED, high if has_ceiling else _UNBOUNDED


def _suits(inherited: TargetScale, own: TargetScale) -> bool:
    """Training would spend its epochs on getting from grams to kilograms."""
    is_near = abs(own.mean - inherited.mean) <= _MAX_SHIFT * max(own.std, inherited.std)
    return is_near and 1 / _MAX_STRETCH <= own.std / inherited.std <= _MAX_STRETCH
