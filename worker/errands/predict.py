"""Predictions in the user's own labels and units, through the feed that training used."""

import json
import math
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Any

import pyarrow.parquet as pq
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from trainport.card import Card, CustomInputs
from trainport.manifest import INDEX_FILE, X_FILE
from worker.custom.blame import Blame
from worker.errands import custom_rows
from worker.faults import JobFailure, is_out_of_memory
from worker.messages import ErrandOrder
from worker.tasks.tables import read_columns
from worker.tasks.uploads import READERS
from worker.training.hardware import Hardware

_ROWS_AT_ONCE = {"images": 16, "tokens": 16, "arrays": 64}
_USUAL_ROWS_AT_ONCE = 1024


@torch.no_grad()
def predict(model: nn.Module, card: Card, order: ErrandOrder, blame: Blame) -> None:
    rows = order.rows
    kept = read_columns(rows, order.keep) if rows and order.keep else None
    has_files = rows and rows.manifest.images
    files = pq.read_table(rows.files[INDEX_FILE], columns=["path"]) if rows and has_files else None
    start = 0
    with order.result.open("w", encoding="utf-8") as file:
        for inputs in _batches(card, order):
            size = len(inputs[0])
            outputs = _run(model, inputs, card, blame)
            lines = list(_raw(outputs, size) if card.raw_outputs else _describe(outputs, card))
            if files:
                for line, name in zip(lines, files.column(0)[start : start + size], strict=True):
                    line["file"] = name.as_py()
            if kept:
                for line, cells in zip(lines, kept.slice(start, size).to_pylist(), strict=True):
                    line["kept"] = cells
            for line in lines:
                print(json.dumps(line, ensure_ascii=False, default=datetime.isoformat), file=file)
            start += size


def _batches(card: Card, order: ErrandOrder) -> Iterator[tuple[Tensor, ...]]:
    rows, inputs = order.rows, card.inputs
    if isinstance(inputs, CustomInputs) and order.json_rows:
        return custom_rows.from_json(order.json_rows, inputs)
    assert rows is not None
    if isinstance(inputs, CustomInputs):
        return custom_rows.from_array(rows.files[X_FILE], inputs)
    feed = READERS[rows.manifest.kind].prediction_feed(rows, inputs, Hardware())
    size = _ROWS_AT_ONCE.get(inputs.kind, _USUAL_ROWS_AT_ONCE)
    return (
        feed.take(some, training=False) for some in torch.arange(rows.manifest.rows).split(size)
    )


def _run(model: nn.Module, inputs: tuple[Tensor, ...], card: Card, blame: Blame) -> Any:
    try:
        return model(*inputs)
    except Exception as error:
        if not isinstance(card.inputs, CustomInputs) or is_out_of_memory(error):
            raise
        # Any other rows have been checked against the card.
        shapes = [tensor.shape for tensor in card.inputs.tensors]
        message = f"{blame.summary(error)}\nGive rows like the dataset's, of the shapes {shapes}."
        raise JobFailure("invalid_input", message) from error


def _raw(outputs: Any, rows: int) -> Iterator[dict[str, Any]]:
    """Each row's part of every tensor. A tensor that is not by row is left out, as null."""

    def part_of(row: int, leaf: Any) -> Any:
        return (
            leaf[row].tolist() if isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) else None
        )

    return ({"prediction": tree_map(partial(part_of, row), outputs)} for row in range(rows))


def _describe(outputs: Tensor, card: Card) -> Iterator[dict[str, Any]]:
    """An input so extreme that the model overflows gets null."""
    outputs = outputs.double().reshape(len(outputs), -1)
    if card.classes is None:
        values = outputs.flatten() * card.target.std + card.target.mean
        for value in values.clamp(*card.target.bounds or (-math.inf, math.inf)).tolist():
            yield {"prediction": value if math.isfinite(value) else None}
        return
    if card.outputs == 1:
        outputs = torch.cat([torch.zeros_like(outputs), outputs], dim=1)
    labels = [str(label) for label in card.classes]
    for best, shares in zip(outputs.argmax(1).tolist(), outputs.softmax(1).tolist(), strict=True):
        if math.isnan(shares[best]):
            yield {"prediction": None, "probabilities": dict.fromkeys(labels)}
        else:
            probabilities = dict(zip(labels, shares, strict=True))
            yield {"prediction": card.classes[best], "probabilities": probabilities}
