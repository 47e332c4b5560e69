"""Data sources: rows by index, and the preprocessing that was fitted to them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from trainport.kinds import TASKS
from trainport.manifest import X_FILE
from trainport.metadata import CustomInputs, Inputs
from trainport_worker.data.custom import prediction
from trainport_worker.data.source import Data, DataSource
from trainport_worker.data.uploads import Upload
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import ModelRequest
from trainport_worker.runtime.registry import find_kinds

SOURCES = find_kinds(__name__, DataSource)  # type: ignore[type-abstract]
_UPLOADS = find_kinds(__name__, Upload)  # type: ignore[type-abstract]
_ROWS_AT_ONCE = {
    "images": 16,
    "tokens": 16,
    "arrays": 64,
    "table": 1024,
    "ngrams": 1024,
    "ratings": 1024,
}


def load_data(context: Context) -> Data:
    upload, task = context.request.files.dataset, context.spec.task
    name = upload.manifest.kind if upload else str(context.spec.dataset.name)
    return SOURCES["chats" if task and TASKS[task].is_language else name](context).load()


def batches_to_predict(request: ModelRequest, inputs: Inputs) -> Iterator[tuple[Tensor, ...]]:
    """A model's arguments, through the preprocessing that training used."""
    rows = request.rows
    if isinstance(inputs, CustomInputs) and request.json_rows:
        return prediction.from_json(request.json_rows, inputs)
    assert rows is not None
    if isinstance(inputs, CustomInputs):
        return prediction.from_array(rows.files[X_FILE], inputs)
    feed = _UPLOADS[rows.manifest.kind].prediction_feed(rows, inputs, Hardware())
    batches = torch.arange(rows.manifest.rows).split(_ROWS_AT_ONCE[inputs.kind])
    return (feed.take(indices, training=False) for indices in batches)
