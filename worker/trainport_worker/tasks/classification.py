"""One class for each row."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainport.metadata import ModelMetadata
from trainport.reports import Baseline, Findings
from trainport_worker.data.dataset import Dataset, Subset
from trainport_worker.data.source import Data
from trainport_worker.runtime.context import Context
from trainport_worker.tasks.findings import class_scores, confusion, worst_rows
from trainport_worker.tasks.task import Task


class Classification(Task):
    """The model gives a score for each class, or for two classes the second one's logit."""

    names = ("classification",)

    def __init__(self, data: Data, context: Context) -> None:
        super().__init__(data, context)
        if data.classes and self.loss_name != "binary_cross_entropy":
            self.metadata.outputs = len(data.classes)
        self._smoothing = context.spec.loss.label_smoothing or 0.0
        self._cpu_weights = weights = _class_weights(data, context)
        self._weights = None if weights is None else weights.to(context.hardware.device)

    def loss_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.metadata.outputs == 1:
            logits = outputs.reshape(targets.shape)
            return F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum")
        labels = targets.flatten().long()
        return F.cross_entropy(
            outputs, labels, self._weights, reduction="sum", label_smoothing=self._smoothing
        )

    def weight(self, dataset: Dataset, indices: Tensor) -> float:
        if self._cpu_weights is None:
            return len(indices)
        return self._cpu_weights[dataset.targets[indices]].sum(dtype=torch.float64).item()

    def summarize(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The answer, the target, the row's plain loss, and the answer's probability."""
        scores, labels = outputs.float().reshape(len(outputs), -1), targets.reshape(-1, 1).long()
        if self.metadata.outputs == 1:
            scores = F.pad(scores, (1, 0))
        answers = scores.argmax(1) if scores.shape[1] > 2 else scores[:, 1] - scores[:, 0]
        logs = scores.log_softmax(1)
        columns = answers, labels[:, 0], -logs.gather(1, labels)[:, 0], logs.amax(1).exp()
        return torch.stack([column.float() for column in columns], dim=1)

    def metrics(self, summaries: Tensor) -> dict[str, float]:
        return classification_metrics(summaries[:, 0], summaries[:, 1], self._count)

    def fit_baseline(self, train: Subset) -> None:
        labels = torch.cat([*train.targets()]).flatten().long()
        counts = labels.bincount(minlength=self._count)
        self.metadata.target_means = (counts.double() / len(labels)).tolist()

    def findings(self, validation: Subset, summaries: Tensor) -> Findings:
        labels, count = self.metadata.classes or [], self._count
        answers, targets, losses, probabilities = summaries.T
        predicted, actual = _chosen(answers, count), targets.long()
        counts = (
            rows.bincount(minlength=count)
            for rows in (actual[predicted == actual], predicted, actual)
        )
        baseline = None
        if shares := self.metadata.target_means:
            usual = shares.index(max(shares))
            baseline = Baseline(
                description="always the most frequent class in training",
                prediction=labels[usual],
                metrics=classification_metrics(torch.full_like(answers, usual), targets, count),
            )
        return Findings(
            baseline=baseline,
            classes=class_scores(labels, *counts),
            confusion=confusion(labels, predicted, actual),
            worst=[
                row.model_copy(
                    update={
                        "actual": labels[actual[place]],
                        "prediction": labels[predicted[place]],
                        "probability": probabilities[place].item(),
                    }
                )
                for place, row in worst_rows(validation, losses)
            ],
        )

    @property
    def _count(self) -> int:
        return max(2, self.metadata.outputs)

    @staticmethod
    def predictions(outputs: Tensor, metadata: ModelMetadata) -> Iterator[dict[str, Any]]:
        """An input so extreme that the model overflows gets null."""
        scores, classes = outputs.double().reshape(len(outputs), -1), metadata.classes or []
        if metadata.outputs == 1:
            scores = torch.cat([torch.zeros_like(scores), scores], dim=1)
        labels = [str(label) for label in classes]
        for best, shares in zip(scores.argmax(1).tolist(), scores.softmax(1).tolist(), strict=True):
            if math.isnan(shares[best]):
                yield {"prediction": None, "probabilities": dict.fromkeys(labels)}
            else:
                probabilities = dict(zip(labels, shares, strict=True))
                yield {"prediction": classes[best], "probabilities": probabilities}

    def adopt_outputs(self, width: int) -> bool:
        """Where the data does not tell the classes, the model's width does."""
        metadata, any_width = self.metadata, self.loss_name == "custom"
        if metadata.classes is None and (width > 1 or any_width):
            metadata.classes, metadata.outputs = list(range(max(2, width))), width
        elif any_width and (width, len(metadata.classes or ())) == (1, 2):
            metadata.outputs = 1
        return metadata.classes is not None and width == metadata.outputs


def classification_metrics(answers: Tensor, targets: Tensor, classes: int) -> dict[str, float]:
    """`answers` are the predicted classes, or for two classes the second one's logit."""
    targets = targets.long()
    predicted = _chosen(answers, classes)
    hits = targets[predicted == targets].bincount(minlength=classes).double()
    mentions = targets.bincount(minlength=classes) + predicted.bincount(minlength=classes)
    metrics = {
        "val_accuracy": hits.sum().item() / len(targets),
        # Over the classes that occur or are predicted.
        "val_f1": (2 * hits / mentions).nanmean().item(),
    }
    if classes == 2:
        metrics["val_auc"] = _area_under_roc(answers, targets)
    return metrics


def _chosen(answers: Tensor, classes: int) -> Tensor:
    return (answers > 0 if classes == 2 else answers).long()


def _area_under_roc(scores: Tensor, targets: Tensor) -> float:
    """The share of pairs that are ordered rightly, ties counting half. NaN with only one class."""
    negatives, positives = scores[targets == 0].sort().values, scores[targets == 1]
    below = torch.searchsorted(negatives, positives)
    below_or_tied = torch.searchsorted(negatives, positives, right=True)
    return ((below + below_or_tied).double().mean() / (2 * len(negatives))).item()


def _class_weights(data: Data, context: Context) -> Tensor | None:
    weights, classes, train = context.spec.loss.class_weights, data.classes or [], data.train
    if weights is None:
        return None
    if weights == "balanced":
        counts = train.dataset.targets[train.indices].bincount(minlength=len(classes))
        return len(train) / (len(classes) * counts.clamp(min=1))
    if isinstance(weights, dict):
        return torch.tensor([weights.get(str(label), 1.0) for label in classes])
    return torch.tensor(weights)
