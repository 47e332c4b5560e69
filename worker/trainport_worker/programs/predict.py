"""Writes a model's predictions as JSON Lines, with the files and cells that they belong to."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from trainport.manifest import INDEX_FILE
from trainport_worker.data.tables import read_columns
from trainport_worker.models.model import Model
from trainport_worker.runtime.messages import ModelRequest
from trainport_worker.tasks import task_of

_ROWS_AT_ONCE = 1024


@torch.no_grad()
def predict(model: Model, request: ModelRequest) -> None:
    rows = request.rows
    kept = _rows_of(read_columns(rows, request.keep)) if rows and request.keep else None
    has_files = rows and rows.manifest.images
    paths = pq.read_table(rows.files[INDEX_FILE], columns=["path"]) if rows and has_files else None
    files = _rows_of(paths) if paths else None
    with request.result.open("w", encoding="utf-8") as file:
        for line in task_of(model.metadata).predict(model, request):
            if files:
                line["file"] = next(files)["path"]
            if kept:
                line["kept"] = next(kept)
            print(json.dumps(line, ensure_ascii=False, default=datetime.isoformat), file=file)


def _rows_of(table: pa.Table) -> Iterator[dict[str, Any]]:
    return (row for batch in table.to_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())
