"""Brings a few JSON inputs into their stored form in memory, with no file and no child process.

Tables go through the very code that reads a file, unless it would leave every cell as it is. Images
are not opened here: only the worker, whose memory is capped, decodes them.
"""

import io
import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainport.link import JSON_ROWS_FILE
from trainport.manifest import (
    IMAGES_FILE,
    INDEX_FILE,
    TABLE_FILE,
    X_FILE,
    ArrayFacts,
    Column,
    Manifest,
    ReadOptions,
)
from trainport.memo import once_for_each
from trainport.metadata import ArrayInputs, CustomInputs, ImageInputs, ModelMetadata, TableInputs
from trainport_service.ingest import IngestRequest
from trainport_service.ingest.formats import json_rows
from trainport_service.ingest.intake import Intake
from trainport_service.ingest.tables.store import convert_table
from trainport_service.predictions import json_inputs
from trainport_service.predictions.rows import check_fit, reading_for

_EXACT_FLOATS = 2**53


def convert(
    inputs: list[Any], metadata: ModelMetadata, keep: list[str]
) -> tuple[Manifest | None, dict[str, bytes]]:
    """The manifest, and the content of each of its files."""
    match metadata.inputs:
        case CustomInputs():
            return None, {JSON_ROWS_FILE: json.dumps(inputs).encode()}
        case ArrayInputs(shape=shape):
            manifest, files = _arrays(json_inputs.as_array(inputs, shape))
        case ImageInputs():
            manifest, files = _images(list(json_inputs.as_images(inputs)))
        case TableInputs() if _are_plain(inputs, metadata):
            manifest, files = _plain_table(inputs, metadata)
        case _:
            intake = Intake(_reading(metadata), Path(os.devnull))
            text = io.StringIO("".join(json_inputs.as_lines(inputs, metadata)))
            manifest, content = convert_table(json_rows.table_in(text, intake), intake)
            files = {TABLE_FILE: content}
    check_fit(manifest, metadata, keep)
    return manifest, files


@once_for_each
def _reading(metadata: ModelMetadata) -> IngestRequest:
    return reading_for(Path(os.devnull), "inputs", ReadOptions(), metadata)


def _are_plain(rows: list[Any], metadata: ModelMetadata) -> bool:
    """Whether each has just the model's columns, with bare numbers and known categories."""
    tests = _tests_of_cells(metadata)
    return all(
        isinstance(row, dict)
        and row.keys() == metadata.columns.keys()
        and all(name in tests and tests[name](cell) for name, cell in row.items())
        for row in rows
    )


@once_for_each
def _tests_of_cells(metadata: ModelMetadata) -> dict[str, Callable[[Any], bool]]:
    def is_number(cell: Any) -> bool:
        return cell is None or (type(cell) in (int, float) and abs(cell) < _EXACT_FLOATS)

    def is_among(known: set[str]) -> Callable[[Any], bool]:
        return lambda cell: cell is None or (isinstance(cell, str) and cell in known)

    tests = {name: is_among(set(known)) for name, known in _reading(metadata).categories.items()}
    for name, kind in metadata.columns.items():
        if kind == "number" and not getattr(metadata.spellings.get(name), "fractions", False):
            tests[name] = is_number
    return tests


def _plain_table(rows: list[Any], metadata: ModelMetadata) -> tuple[Manifest, dict[str, bytes]]:
    kinds = metadata.columns.items()
    schema = pa.schema({n: pa.float64() if kind == "number" else pa.string() for n, kind in kinds})
    options = {"compression": None, "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.Table.from_pylist(rows, schema), file := io.BytesIO(), **options)
    columns = [Column(name=name, type=kind, missing=0, distinct=0) for name, kind in kinds]
    return Manifest(kind="table", rows=len(rows), columns=columns), {TABLE_FILE: file.getvalue()}


def _arrays(x: np.ndarray) -> tuple[Manifest, dict[str, bytes]]:
    np.save(file := io.BytesIO(), x)
    facts = ArrayFacts(
        x_shape=list(x.shape), x_dtype=str(x.dtype), y_shape=None, y_dtype=None, y=None
    )
    return Manifest(kind="arrays", rows=len(x), arrays=facts), {X_FILE: file.getvalue()}


def _images(images: list[bytes]) -> tuple[Manifest, dict[str, bytes]]:
    sizes = list(map(len, images))
    index = {
        "path": [f"inputs.{number}" for number in range(len(images))],
        "offset": [0, *itertools.accumulate(sizes[:-1])],
        "size": sizes,
    }
    pq.write_table(pa.table(index), file := io.BytesIO())
    files = {INDEX_FILE: file.getvalue(), IMAGES_FILE: b"".join(images)}
    return Manifest(kind="images", rows=len(images)), files
