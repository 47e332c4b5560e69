"""Any number of labels for each row."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainport.metadata import Label, ModelMetadata
from trainport.reports import Baseline, Findings
from trainport_worker.data.dataset import Batch, Dataset, Subset
from trainport_worker.data.source import Data
from trainport_worker.runtime.context import Context
from trainport_worker.tasks.findings import class_scores, worst_rows
from trainport_worker.tasks.task import Task

# What a summary says of each label, as a sum of these.
_PREDICTED, _ACTUAL = 1, 2


class Multilabel(Task):
    """The model gives a logit for each label, and predicts those above zero."""

    names = ("multilabel",)

    def __init__(self, data: Data, context: Context) -> None:
        super().__init__(data, context)
        self.metadata.classes = data.classes or list(range(data.target_size))
        self.metadata.outputs = len(self.metadata.classes)

    def load(self, dataset: Dataset, indices: Tensor, *, training: bool) -> Batch:
        inputs, targets = dataset.load(indices, training=training)
        return Batch(inputs, targets.float())

    def loss_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _losses(outputs, targets).sum()

    def summarize(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outcomes = _PREDICTED * (outputs > 0) + _ACTUAL * (targets > 0.5)
        return torch.cat([_losses(outputs, targets)[:, None].float(), outcomes.float()], dim=1)

    def metrics(self, summaries: Tensor) -> dict[str, float]:
        return _metrics(*_unpacked(summaries))

    def fit_baseline(self, train: Subset) -> None:
        counts = torch.stack([(part > 0.5).sum(0) for part in train.targets()]).sum(0)
        self.metadata.target_means = (counts.double() / len(train)).tolist()

    def findings(self, validation: Subset, summaries: Tensor) -> Findings:
        labels, (predicted, actual) = self.metadata.classes or [], _unpacked(summaries)

        def named(chosen: Tensor) -> list[Label]:
            return [labels[place] for place in chosen.nonzero().flatten().tolist()]

        baseline = None
        if shares := self.metadata.target_means:
            order = torch.tensor(shares).argsort(descending=True, stable=True)
            usual = torch.isin(torch.arange(len(labels)), order[: max(1, round(sum(shares)))])
            baseline = Baseline(
                description="always the most frequent labels in training, as many as a row has",
                prediction=named(usual),
                metrics=_metrics(usual.expand_as(actual), actual),
            )
        counts = (each.sum(0) for each in (predicted & actual, predicted, actual))
        return Findings(
            baseline=baseline,
            classes=class_scores(labels, *counts),
            worst=[
                row.model_copy(
                    update={"actual": named(actual[place]), "prediction": named(predicted[place])}
                )
                for place, row in worst_rows(validation, summaries[:, 0])
            ],
        )

    @staticmethod
    def predictions(outputs: Tensor, metadata: ModelMetadata) -> Iterator[dict[str, Any]]:
        """The likeliest label first. An input so extreme that the model overflows gets null."""
        labels = metadata.classes or []
        names = [str(label) for label in labels]
        for logits, shares in zip(
            outputs.tolist(), outputs.double().sigmoid().tolist(), strict=True
        ):
            if any(map(math.isnan, shares)):
                yield {"prediction": None, "probabilities": dict.fromkeys(names)}
                continue
            chosen = sorted((-logit, place) for place, logit in enumerate(logits) if logit > 0)
            yield {
                "prediction": [labels[place] for _, place in chosen],
                "probabilities": dict(zip(names, shares, strict=True)),
            }


def _losses(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").mean(1)


def _unpacked(summaries: Tensor) -> tuple[Tensor, Tensor]:
    outcomes = summaries[:, 1:].to(torch.uint8)
    return (outcomes & _PREDICTED).bool(), (outcomes & _ACTUAL).bool()


def _metrics(predicted: Tensor, actual: Tensor) -> dict[str, float]:
    hits = (predicted & actual).sum(0).double()
    mentions = predicted.sum(0) + actual.sum(0)
    return {
        "val_micro_f1": (2 * hits.sum() / mentions.sum()).item(),
        # Over the labels that occur or are predicted.
        "val_f1": (2 * hits / mentions).nanmean().item(),
        "val_accuracy": (predicted == actual).all(1).double().mean().item(),
    }
