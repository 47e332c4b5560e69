"""Validation metrics, computed once from every row's result and never averaged over ranks."""

import torch
from torch import Tensor


def regression_metrics(predictions: Tensor, targets: Tensor) -> dict[str, float]:
    errors = predictions.double() - targets
    return {"val_rmse": errors.square().mean().sqrt().item(), "val_mae": errors.abs().mean().item()}


def classification_metrics(summaries: Tensor, targets: Tensor, classes: int) -> dict[str, float]:
    """`summaries` are the predicted classes, or for two classes the second one's logit."""
    targets = targets.long()
    predicted = (summaries > 0 if classes == 2 else summaries).long()
    hits = targets[predicted == targets].bincount(minlength=classes).double()
    mentions = targets.bincount(minlength=classes) + predicted.bincount(minlength=classes)
    metrics = {
        "val_accuracy": hits.sum().item() / len(targets),
        # Over the classes that occur or are predicted.
        "val_f1": (2 * hits / mentions).nanmean().item(),
    }
    if classes == 2:
        metrics["val_auc"] = _area_under_roc(summaries, targets)
    return metrics


def _area_under_roc(scores: Tensor, targets: Tensor) -> float:
    """The share of pairs that are ordered rightly, ties counting half. NaN with only one class."""
    negatives, positives = scores[targets == 0].sort().values, scores[targets == 1]
    below = torch.searchsorted(negatives, positives)
    below_or_tied = torch.searchsorted(negatives, positives, right=True)
    return ((below + below_or_tied).double().mean() / (2 * len(negatives))).item()
