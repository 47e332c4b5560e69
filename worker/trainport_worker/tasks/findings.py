"""What the reports of several tasks share."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trainport.metadata import Label
from trainport.reports import MAX_CONFUSED_CLASSES, MAX_WORST_ROWS, ClassScores, Confusion, WorstRow
from trainport_worker.data.dataset import Subset


def worst_rows(rows: Subset, errors: Tensor) -> Iterator[tuple[int, WorstRow]]:
    """Each with its place among `rows`. Of equal errors the earliest comes first."""
    bar = errors.topk(min(MAX_WORST_ROWS, len(errors))).values[-1]
    candidates = (~(errors < bar)).nonzero().flatten()
    order = errors[candidates].argsort(descending=True, stable=True)
    for place in candidates[order[:MAX_WORST_ROWS]].tolist():
        yield place, WorstRow(row=int(rows.indices[place]) + 1, error=errors[place].item())


def class_scores(
    labels: Sequence[Label], hits: Tensor, predicted: Tensor, actual: Tensor
) -> list[ClassScores]:
    """From three counts of rows for each class."""
    hits = hits.double()
    columns = hits / predicted, hits / actual, 2 * hits / (predicted + actual), actual
    return [
        ClassScores(label=label, precision=precision, recall=recall, f1=f1, support=support)
        for label, precision, recall, f1, support in zip(
            labels, *(column.tolist() for column in columns), strict=True
        )
    ]


def confusion(labels: Sequence[Label], predicted: Tensor, actual: Tensor) -> Confusion:
    wrong = predicted != actual
    mistakes = torch.cat([predicted[wrong], actual[wrong]]).bincount(minlength=len(labels))
    shown = mistakes.argsort(descending=True, stable=True)[:MAX_CONFUSED_CLASSES].sort().values
    has_others = len(shown) < len(labels)
    places = torch.full([len(labels)], len(shown)).index_put([shown], torch.arange(len(shown)))
    side = len(shown) + has_others
    counts = (places[actual] * side + places[predicted]).bincount(minlength=side * side)
    return Confusion(
        labels=[labels[index] for index in shown.tolist()],
        matrix=counts.view(side, side).tolist(),
        has_others=has_others,
    )
