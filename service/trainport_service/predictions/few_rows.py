"""Brings a few JSON inputs into their stored form in memory, with no file and no child process.

Tables go through the very code that reads a file. Images are not opened here: only the worker,
whose memory is capped, decodes them.
"""

import io
import itertools
import json
import os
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
    Manifest,
    ReadOptions,
)
from trainport.memo import once_for_each
from trainport.metadata import ArrayInputs, CustomInputs, ImageInputs, ModelMetadata
from trainport_service.ingest import IngestRequest
from trainport_service.ingest.formats import json_rows
from trainport_service.ingest.intake import Intake
from trainport_service.ingest.tables.store import convert_table
from trainport_service.predictions import json_inputs
from trainport_service.predictions.rows import check_fit, reading_for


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
