"""Predictions in the user's own labels and units, through the feed that training used."""

import json
import math
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

from trainport.card import Card
from trainport.manifest import INDEX_FILE
from worker.messages import LocalDataset
from worker.tasks.tables import read_columns
from worker.tasks.uploads import READERS
from worker.training.hardware import Hardware

_ROWS_AT_ONCE = {"images": 16, "tokens": 16, "arrays": 64}
_USUAL_ROWS_AT_ONCE = 1024


def predict(model: nn.Module, card: Card, rows: LocalDataset, keep: list[str], path: Path) -> None:
    feed = READERS[rows.manifest.kind].prediction_feed(rows, card.inputs, Hardware())
    size = _ROWS_AT_ONCE.get(card.inputs.kind, _USUAL_ROWS_AT_ONCE)
    kept = read_columns(rows, keep) if keep else None
    files = (
        pq.read_table(rows.files[INDEX_FILE], columns=["path"]) if rows.manifest.images else None
    )
    with path.open("w", encoding="utf-8") as file:
        for indices in torch.arange(rows.manifest.rows).split(size):
            lines = list(_describe(model(*feed.take(indices, training=False)).double(), card))
            start = int(indices[0])
            if files:
                for line, name in zip(lines, files.column(0)[start : start + size], strict=True):
                    line["file"] = name.as_py()
            if kept:
                for line, cells in zip(lines, kept.slice(start, size).to_pylist(), strict=True):
                    line["kept"] = cells
            for line in lines:
                print(json.dumps(line, ensure_ascii=False, default=datetime.isoformat), file=file)


def _describe(outputs: Tensor, card: Card) -> Iterator[dict[str, Any]]:
    """An input so extreme that the model overflows gets null."""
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
