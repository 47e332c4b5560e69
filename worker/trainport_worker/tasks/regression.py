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
from trainport.reports import Baseline, Findings, Residuals
from trainport_worker.data.dataset import Dataset, FeedDataset, Subset
from trainport_worker.data.source import Data
from trainport_worker.runtime.context import Context
from trainport_worker.tasks.findings import worst_rows
from trainport_worker.tasks.task import Task

LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
}

_BINS = 30
_ROWS_PLOTTED = 500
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
        self._as_written: dict[Dataset, Tensor] = {}
        if context.spec.dataset.id:
            if not data.trained:
                targets = data.train.dataset.targets[data.train.indices]
                self.metadata.target = _fit_scale(targets, context)
            scale = self.metadata.target
            for dataset in {data.train.dataset, data.validation.dataset}:
                assert isinstance(dataset, FeedDataset)
                self._as_written[dataset] = dataset.targets
                dataset.replace_targets(((dataset.targets - scale.mean) / scale.std).float())

    def loss_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Reshaped, since broadcasting would compare every output with every target.
        outputs = outputs.reshape(targets.shape)
        return LOSSES[self.loss_name](outputs, targets.float(), reduction="sum")

    def summarize(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([outputs.flatten().float(), targets.flatten().float()], dim=1)

    def metrics(self, summaries: Tensor) -> dict[str, float]:
        scale = self.metadata.target
        actual = summaries[:, 1].double() * scale.std + scale.mean
        return _metrics(actual - _predicted(summaries[:, 0], scale))

    def fit_baseline(self, train: Subset) -> None:
        written = self._as_written.get(train.dataset)
        targets = torch.cat([*train.targets()]) if written is None else written[train.indices]
        self.metadata.target_means = [targets.double().numpy().mean().item()]

    def findings(self, validation: Subset, summaries: Tensor) -> Findings:
        written = self._as_written.get(validation.dataset)
        actual = summaries[:, 1].double() if written is None else written[validation.indices]
        predicted = _predicted(summaries[:, 0], self.metadata.target)
        baseline = None
        if means := self.metadata.target_means:
            baseline = Baseline(
                description="always the mean in training",
                prediction=means[0],
                metrics=_metrics(actual - means[0]),
            )
        return Findings(
            baseline=baseline,
            residuals=_residuals(actual.numpy(), predicted.numpy()),
            worst=[
                row.model_copy(
                    update={"actual": actual[place].item(), "prediction": predicted[place].item()}
                )
                for place, row in worst_rows(validation, (actual - predicted).abs())
            ],
        )

    @staticmethod
    def predictions(outputs: Tensor, metadata: ModelMetadata) -> Iterator[dict[str, Any]]:
        """An input so extreme that the model overflows gets null."""
        for value in _predicted(outputs, metadata.target).tolist():
            yield {"prediction": value if abs(value) < _UNBOUNDED else None}


def _predicted(outputs: Tensor, scale: TargetScale) -> Tensor:
    values = outputs.double().flatten() * scale.std + scale.mean
    return values.clamp(*scale.bounds or (-math.inf, math.inf))


def _metrics(errors: Tensor) -> dict[str, float]:
    return {"val_rmse": errors.square().mean().sqrt().item(), "val_mae": errors.abs().mean().item()}


def _residuals(actual: np.ndarray, predicted: np.ndarray) -> Residuals | None:
    """None if the model overflows."""
    residuals = actual - predicted
    if not np.isfinite(residuals).all():
        return None
    reach = abs(residuals).max() or 1
    counts, edges = np.histogram(residuals, _BINS, (-reach, reach))
    every = math.ceil(len(actual) / _ROWS_PLOTTED)
    return Residuals(
        mean=residuals.mean(),
        std=residuals.std(),
        r2=1 - np.square(residuals).mean() / actual.var() if actual.var() else None,
        edges=edges.tolist(),
        counts=counts.tolist(),
        sample=np.stack([actual, predicted], axis=1)[::every].tolist(),
    )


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
