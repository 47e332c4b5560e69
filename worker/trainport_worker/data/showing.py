"""Shows a few rows as their owner knows them: by their cells, their files and their pictures."""

import base64
import io
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import Tensor

from trainport.defaults.columns import input_columns
from trainport.defaults.language import language_columns
from trainport.images import decode_image
from trainport.manifest import INDEX_FILE, TABLE_FILE
from trainport.metadata import ImageInputs
from trainport.reports import WorstRow
from trainport_worker.data.dataset import FeedDataset
from trainport_worker.data.images import ImageFiles
from trainport_worker.data.source import Data
from trainport_worker.runtime.messages import JobRequest, LocalDataset

_MAX_COLUMNS = 50
_MAX_CHARACTERS = 1000
_PICTURE_SIDE = 128


def shown(worst: list[WorstRow], data: Data, request: JobRequest) -> list[WorstRow]:
    upload = request.files.validation or request.files.dataset
    rows = [each.row - 1 for each in worst if each.row]
    found: dict[str, list[Any]] = {}
    if rows and upload and TABLE_FILE in upload.files:
        found["values"] = _cells(upload, rows, request)
    if rows and isinstance(data.inputs, ImageInputs):
        if upload:
            found["file"] = [each["path"] for each in _read(upload, INDEX_FILE, rows, ["path"])]
            files, levels = ImageFiles(upload), data.inputs.levels
            images = [decode_image(files.read(row), _PICTURE_SIDE, levels) for row in rows]
        else:
            images = _as_fed(data, data.inputs, torch.tensor(rows))
        found |= {"picture": list(map(_data_url, images))} if images else {}
    return [
        each.model_copy(
            update={name: cells[rows.index(each.row - 1)] for name, cells in found.items()}
        )
        if each.row
        else each
        for each in worst
    ]


def _cells(upload: LocalDataset, rows: list[int], request: JobRequest) -> list[dict[str, Any]]:
    """Of a wide table, the ids and what the model reads."""
    asked, columns = request.spec.dataset, upload.manifest.columns
    read = {asked.target, *input_columns(asked), *language_columns(asked)}
    first = sorted(columns, key=lambda each: (not each.identifier, each.name not in read))
    kept = {column.name for column in first[:_MAX_COLUMNS]}
    names = [column.name for column in columns if column.name in kept]
    return [
        {name: _plain(row[name]) for name in names}
        for row in _read(upload, TABLE_FILE, rows, names)
    ]


def _read(upload: LocalDataset, name: str, rows: list[int], columns: list[str]) -> list[Any]:
    """Only the row groups that hold them."""
    found: dict[int, Any] = {}
    with pq.ParquetFile(upload.files[name]) as file:
        first = 0
        for group in range(file.num_row_groups):
            end = first + file.metadata.row_group(group).num_rows
            if inside := [row for row in rows if first <= row < end]:
                table = file.read_row_group(group, columns, use_threads=False)
                found |= {row: table.slice(row - first, 1).to_pylist()[0] for row in inside}
            first = end
    return [found[row] for row in rows]


def _plain(cell: Any) -> Any:
    if isinstance(cell, datetime):
        return cell.isoformat().removesuffix("T00:00:00")
    if isinstance(cell, str) and len(cell) > _MAX_CHARACTERS:
        return cell[: _MAX_CHARACTERS - 1] + "…"
    return cell


def _as_fed(data: Data, inputs: ImageInputs, rows: Tensor) -> list[Image.Image]:
    """A public set has no files, so its normalisation is undone."""
    assert isinstance(data.validation.dataset, FeedDataset)
    fed = data.validation.dataset.first_feed.take(rows, training=False)[0]
    if fed.dim() != 4:
        return []
    pixels = fed.float().cpu().permute(0, 2, 3, 1).numpy() * inputs.std + inputs.mean
    return [
        Image.fromarray(np.squeeze(each.clip(0, 1) * 255).round().astype("u1")) for each in pixels
    ]


def _data_url(image: Image.Image) -> str:
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    image.convert("RGB").save(content := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
