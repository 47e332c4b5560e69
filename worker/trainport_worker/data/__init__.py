"""Data sources: rows by index, and the preprocessing that was fitted to them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from trainport.kinds import is_language
from trainport.manifest import X_FILE
from trainport.metadata import CustomInputs, Inputs, NgramInputs, TokenInputs
from trainport_worker.data.custom import prediction
from trainport_worker.data.source import Data, DataSource
from trainport_worker.data.uploads import Upload
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import LocalDataset
from trainport_worker.runtime.registry import find_kinds

SOURCES = find_kinds(__name__, DataSource)  # type: ignore[type-abstract]
_UPLOADS = find_kinds(__name__, Upload)  # type: ignore[type-abstract]
_ROWS_AT_ONCE = {
    "images": 16,
    "tokens": 16,
    "arrays": 64,
    "custom": prediction.ROWS_AT_ONCE,
    "table": 1024,
    "ngrams": 1024,
    "ratings": 1024,
    "interactions": 256,
}


def load_data(context: Context) -> Data:
    return source_of(context).load()


def source_of(context: Context) -> DataSource:
    upload, task = context.request.files.dataset, context.spec.task
    name = upload.manifest.kind if upload else str(context.spec.dataset.name)
    if is_language(task):
        name = "chats"
    elif task == "ranking":
        name = "interactions"
    return SOURCES[name](context)


def batches_to_predict(
    rows: LocalDataset | None, json_rows: Path | None, inputs: Inputs, hardware: Hardware
) -> Iterator[tuple[Tensor, ...]]:
    """A model's arguments, through the preprocessing that training used."""
    if isinstance(inputs, CustomInputs):
        if json_rows:
            own = prediction.from_json(json_rows, inputs)
        else:
            assert rows is not None
            own = prediction.from_array(rows.files[X_FILE], inputs)
        return (tuple(map(hardware.upload, batch)) for batch in own)
    assert rows is not None
    feed = _UPLOADS[rows.manifest.kind].prediction_feed(rows, inputs, hardware)
    batches = torch.arange(rows.manifest.rows).split(rows_at_once(inputs))
    return (feed.take(indices, training=False) for indices in batches)


def rows_at_once(inputs: Inputs) -> int:
    return _ROWS_AT_ONCE[inputs.kind]


def joined(batches: Sequence[tuple[Tensor, ...]], inputs: Inputs) -> tuple[Tensor, ...]:
    """Several batches as one. Texts are padded as their own feeds pad them."""
    if isinstance(inputs, NgramInputs | TokenInputs):
        longest = max(ids.shape[1] for ids, _ in batches)
        pad_id = inputs.pad_id if isinstance(inputs, TokenInputs) else 0
        batches = [
            (F.pad(ids, room := (0, longest - ids.shape[1]), value=pad_id), F.pad(weights, room))
            for ids, weights in batches
        ]
    return tuple(map(torch.cat, zip(*batches, strict=True)))
