"""The metrics that a job can be stopped or ranked by."""

from typing import Literal

Metric = Literal["val_loss", "loss", "val_accuracy", "val_f1", "val_auc", "val_rmse", "val_mae"]
RISING_METRICS: frozenset[Metric] = frozenset({"val_accuracy", "val_f1", "val_auc"})


def validation_metrics(classes: int | None) -> list[Metric]:
    """What is measured beside the losses. `classes` is None when the target is a number."""
    if classes is None:
        return ["val_rmse", "val_mae"]
    return ["val_accuracy", "val_f1", "val_auc"] if classes == 2 else ["val_accuracy", "val_f1"]


def as_cost(metric: Metric, value: float) -> float:
    """With its sign turned if need be, so that lower is better."""
    return -value if metric in RISING_METRICS else value
