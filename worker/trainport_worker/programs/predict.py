"""Predictions in the user's own labels and units, through the feed that training used."""

import json
from datetime import datetime
from typing import Any

import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

from trainport.manifest import INDEX_FILE
from trainport.metadata import CustomInputs, ModelMetadata
from trainport_worker.data import batches_to_predict
from trainport_worker.data.tables import read_columns
from trainport_worker.runtime.blame import Blame
from trainport_worker.runtime.errors import JobFailure, is_out_of_memory
from trainport_worker.runtime.messages import ModelRequest
from trainport_worker.tasks import predictions


@torch.no_grad()
def predict(model: nn.Module, metadata: ModelMetadata, request: ModelRequest, blame: Blame) -> None:
    rows = request.rows
    kept = read_columns(rows, request.keep) if rows and request.keep else None
    has_files = rows and rows.manifest.images
    files = pq.read_table(rows.files[INDEX_FILE], columns=["path"]) if rows and has_files else None
    start = 0
    with request.result.open("w", encoding="utf-8") as file:
        for inputs in batches_to_predict(request, metadata.inputs):
            size = len(inputs[0])
            outputs = _run(model, inputs, metadata, blame)
            lines = list(predictions(outputs, metadata))
            if files:
                for line, name in zip(lines, files.column(0)[start : start + size], strict=True):
                    line["file"] = name.as_py()
            if kept:
                for line, cells in zip(lines, kept.slice(start, size).to_pylist(), strict=True):
                    line["kept"] = cells
            for line in lines:
                print(json.dumps(line, ensure_ascii=False, default=datetime.isoformat), file=file)
            start += size


def _run(
    model: nn.Module, inputs: tuple[Tensor, ...], metadata: ModelMetadata, blame: Blame
) -> Any:
    try:
        return model(*inputs)
    except Exception as error:
        if not isinstance(metadata.inputs, CustomInputs) or is_out_of_memory(error):
            raise
        # Any other rows have been checked against the metadata.
        shapes = [tensor.shape for tensor in metadata.inputs.tensors]
        message = f"{blame.summary(error)}\nGive rows like the dataset's, of the shapes {shapes}."
        raise JobFailure("invalid_input", message) from error
