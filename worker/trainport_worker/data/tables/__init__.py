"""Tables, which a job may read as features, as a text or as ratings."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pydantic import TypeAdapter
from torch import Tensor

from trainport.defaults.columns import input_columns
from trainport.manifest import TABLE_FILE
from trainport.metadata import (
    Inputs,
    InteractionInputs,
    ModelMetadata,
    NgramInputs,
    RatingInputs,
    TableInputs,
    TokenInputs,
)
from trainport_worker.data.dataset import Feed, mapped
from trainport_worker.data.source import Data
from trainport_worker.data.tables import features, ngrams, ratings, tokens
from trainport_worker.data.uploads import Upload, mix
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import LocalDataset
from trainport_worker.runtime.once import made_once


class Encoding(Protocol):
    """What the module for one way of reading a table has. `inputs` are of its own kind."""

    def fit(self, training_rows: pa.Table, context: Context) -> Inputs: ...

    def inherit(self, inputs: Any, training_rows: pa.Table, context: Context) -> Inputs:
        """The inputs of `init_from`, with what is new in these rows if the model can grow."""

    def encode(self, table: pa.Table, inputs: Any) -> list[np.ndarray]: ...

    @property
    def feed(self) -> Callable[[list[Tensor], Any, Hardware], Feed]: ...


_ENCODINGS: dict[type[Inputs], Encoding] = {
    TableInputs: features,
    NgramInputs: ngrams,
    TokenInputs: tokens,
    RatingInputs: ratings,
    InteractionInputs: ratings,
}
_INPUTS: TypeAdapter[Inputs] = TypeAdapter(Inputs)
_ROWS_FOR_THREADS = 10_000


class Tables(Upload):
    names = ("table",)

    def load(self) -> Data:
        data = super().load()
        data.has_fixed_shapes = not self.spec.dataset.text
        describe_columns(data, self.context)
        return data

    def read_targets(self, upload: LocalDataset) -> pa.ChunkedArray:
        return read_columns(upload, [str(self.spec.dataset.target)]).column(0)

    def fit(self, upload: LocalDataset, rows: Tensor) -> Inputs:
        dataset, context = self.spec.dataset, self.context
        kind: type[Inputs] = RatingInputs if dataset.user else TableInputs
        if dataset.text:
            kind = TokenInputs if self.spec.model.repo else NgramInputs
        encoding, inherited = _ENCODINGS[kind], context.inherited(kind)

        def write(folder: Path) -> None:
            table = read_columns(upload, input_columns(dataset)).take(rows.numpy())
            if inherited:
                inputs = encoding.inherit(inherited, table, context)
            else:
                inputs = encoding.fit(table, context)
            (folder / "json").write_bytes(_INPUTS.dump_json(inputs))

        fitted = made_once(context.request.scratch_dir / "fitted", write)
        return _INPUTS.validate_json((fitted / "json").read_bytes())

    def training_feed(self, upload: LocalDataset, inputs: Inputs) -> Feed:
        encoding, scratch_dir = _ENCODINGS[type(inputs)], self.context.request.scratch_dir

        def write(folder: Path) -> None:
            table = read_columns(upload, input_columns(self.spec.dataset))
            for index, array in enumerate(encoding.encode(table, inputs)):
                np.save(folder / f"{index}.npy", array)

        folder = made_once(scratch_dir / upload.manifest.files[TABLE_FILE].sha256, write)
        arrays = [mapped(path) for path in sorted(folder.iterdir())]
        return encoding.feed(arrays, inputs, self.context.hardware)

    @staticmethod
    def prediction_feed(upload: LocalDataset, inputs: Inputs, hardware: Hardware) -> Feed:
        encoding = _ENCODINGS[type(inputs)]
        arrays = encoding.encode(read_columns(upload), inputs)
        return encoding.feed([torch.tensor(array) for array in arrays], inputs, hardware)

    def hash_rows(self, upload: LocalDataset) -> np.ndarray:
        table = read_columns(upload, input_columns(self.spec.dataset))
        return reduce(mix, map(_hash_cells, table.columns))


def describe_columns(data: Data, context: Context) -> None:
    """So that rows for prediction are read as these were."""
    upload = context.request.files.dataset
    assert upload is not None
    columns = {column.name: column for column in upload.manifest.columns}
    names = input_columns(context.spec.dataset)
    data.columns = {name: columns[name].type for name in names}
    data.spellings = {name: found for name in names if (found := columns[name].spelling)}
    if context.parent:
        _follow(context.parent, data)


def _hash_cells(column: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        coded = column.dictionary_encode(null_encoding="encode").combine_chunks()
        hashes = np.fromiter(map(hash, coded.dictionary.to_pylist()), np.int64)
        return np.asarray(hashes[coded.indices.to_numpy()])
    return np.asarray(column.to_numpy().astype(np.float64).view(np.int64))


def _follow(parent: ModelMetadata, data: Data) -> None:
    """The columns must mean what they meant to the job of `init_from`."""
    if parent.columns != data.columns:
        raise JobFailure(
            "invalid_model",
            f"The job of init_from had the column types {parent.columns}. Upload this dataset "
            "with those `types`.",
        )
    for name in data.spellings.keys() & parent.spellings.keys():
        own, theirs = data.spellings[name], parent.spellings[name]
        if mismatch := own.mismatch(theirs):
            raise JobFailure(
                "invalid_model",
                f"The column {name!r} {mismatch} in the job of init_from. Convert it, and upload "
                "the dataset again.",
            )
        zoned = theirs.zoned if own.zoned is None else own.zoned
        kept = {"unit": own.unit or theirs.unit, "zoned": zoned}
        data.spellings[name] = own.model_copy(update=kept)


def read_columns(data: LocalDataset, names: list[str] | None = None) -> pa.Table:
    # Not `read_table`, which takes a dot in a name for a path into a nested column.
    with pq.ParquetFile(data.files[TABLE_FILE]) as file:
        return file.read(names, use_threads=data.manifest.rows > _ROWS_FOR_THREADS)
