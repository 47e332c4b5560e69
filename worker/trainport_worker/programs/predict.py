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

from trainport.manifest import INDEX_FILE, X_FILE
from trainport.metadata import CustomInputs, ModelMetadata
from trainport_worker.data.custom import prediction
from trainport_worker.data.tables import read_columns
from trainport_worker.data.uploads import READERS
from trainport_worker.runtime.blame import Blame
from trainport_worker.runtime.errors import JobFailure, is_out_of_memory
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import ModelRequest

_ROWS_AT_ONCE = {"images": 16, "tokens": 16, "arrays": 64}
_USUAL_ROWS_AT_ONCE = 1024


@torch.no_grad()
def predict(model: nn.Module, metadata: ModelMetadata, request: ModelRequest, blame: Blame) -> None:
    rows = request.rows
    kept = read_columns(rows, request.keep) if rows and request.keep else None
    has_files = rows and rows.manifest.images
    files = pq.read_table(rows.files[INDEX_FILE], columns=["path"]) if rows and has_files else None
    start = 0
    with request.result.open("w", encoding="utf-8") as file:
        for inputs in _batches(metadata, request):
            size = len(inputs[0])
            outputs = _run(model, inputs, metadata, blame)
            lines = list(
                _raw(outputs, size) if metadata.raw_outputs else _describe(outputs, metadata)
            )
            if files:
                for line, name in zip(lines, files.column(0)[start : start + size], strict=True):
                    line["file"] = name.as_py()
            if kept:
                for line, cells in zip(lines, kept.slice(start, size).to_pylist(), strict=True):
                    line["kept"] = cells
            for line in lines:
                print(json.dumps(line, ensure_ascii=False, default=datetime.isoformat), file=file)
            start += size


def _batches(metadata: ModelMetadata, request: ModelRequest) -> Iterator[tuple[Tensor, ...]]:
    rows, inputs = request.rows, metadata.inputs
    if isinstance(inputs, CustomInputs) and request.json_rows:
        return prediction.from_json(request.json_rows, inputs)
    assert rows is not None
    if isinstance(inputs, CustomInputs):
        return prediction.from_array(rows.files[X_FILE], inputs)
    feed = READERS[rows.manifest.kind].prediction_feed(rows, inputs, Hardware())
    size = _ROWS_AT_ONCE.get(inputs.kind, _USUAL_ROWS_AT_ONCE)
    return (
        feed.take(some, training=False) for some in torch.arange(rows.manifest.rows).split(size)
    )


def _run(
    model: nn.Module, inputs: tuple[Tensor, ...], metadata: ModelMetadata, blame: Blame
) -> Any:
    try:
        return model(*inputs)
    except Exception as error:
        if not isinstance(metadata.inputs, CustomInputs) or is_out_of_memory(error):
            raise
        # Any other rows have been checked against the card.
        shapes = [tensor.shape for tensor in metadata.inputs.tensors]
        message = f"{blame.summary(error)}\nGive rows like the dataset's, of the shapes {shapes}."
        raise JobFailure("invalid_input", message) from error


def _raw(outputs: Any, rows: int) -> Iterator[dict[str, Any]]:
    """Each row's part of every tensor. A tensor that is not by row is left out, as null."""

    def part_of(row: int, leaf: Any) -> Any:
        return (
            leaf[row].tolist() if isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) else None
        )

    return ({"prediction": tree_map(partial(part_of, row), outputs)} for row in range(rows))


def _describe(outputs: Tensor, metadata: ModelMetadata) -> Iterator[dict[str, Any]]:
    """An input so extreme that the model overflows gets null."""
    outputs = outputs.double().reshape(len(outputs), -1)
    if metadata.classes is None:
        values = outputs.flatten() * metadata.target.std + metadata.target.mean
        for value in values.clamp(*metadata.target.bounds or (-math.inf, math.inf)).tolist():
            yield {"prediction": value if math.isfinite(value) else None}
        return
    if metadata.outputs == 1:
        outputs = torch.cat([torch.zeros_like(outputs), outputs], dim=1)
    labels = [str(label) for label in metadata.classes]
    for best, shares in zip(outputs.argmax(1).tolist(), outputs.softmax(1).tolist(), strict=True):
        if math.isnan(shares[best]):
            yield {"prediction": None, "probabilities": dict.fromkeys(labels)}
        else:
            probabilities = dict(zip(labels, shares, strict=True))
            yield {"prediction": metadata.classes[best], "probabilities": probabilities}
