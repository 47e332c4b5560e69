"""Tables, which a job may read as features, as a text or as ratings."""

from collections.abc import Callable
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
from trainport.metadata import Inputs, NgramInputs, RatingInputs, TableInputs, TokenInputs
from trainport_worker.data.context import Context
from trainport_worker.data.source import Feed, mapped
from trainport_worker.data.tables import features, ngrams, ratings, tokens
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
}
_INPUTS: TypeAdapter[Inputs] = TypeAdapter(Inputs)


def read_targets(data: LocalDataset, context: Context) -> pa.ChunkedArray:
    return read_columns(data, [str(context.spec.dataset.target)]).column(0)


def fit(data: LocalDataset, rows: Tensor, context: Context) -> Inputs:
    dataset = context.spec.dataset
    kind: type[Inputs] = RatingInputs if dataset.user else TableInputs
    if dataset.text:
        kind = TokenInputs if context.spec.model.name == "huggingface" else NgramInputs
    encoding, inherited = _ENCODINGS[kind], context.inherited(kind)

    def write(folder: Path) -> None:
        table = read_columns(data, input_columns(dataset)).take(rows.numpy())
        if inherited:
            inputs = encoding.inherit(inherited, table, context)
        else:
            inputs = encoding.fit(table, context)
        (folder / "json").write_bytes(_INPUTS.dump_json(inputs))

    fitted = made_once(context.request.scratch_dir / "fitted", write)
    return _INPUTS.validate_json((fitted / "json").read_bytes())


def training_feed(data: LocalDataset, inputs: Inputs, context: Context) -> Feed:
    encoding = _ENCODINGS[type(inputs)]

    def write(folder: Path) -> None:
        table = read_columns(data, input_columns(context.spec.dataset))
        for index, array in enumerate(encoding.encode(table, inputs)):
            np.save(folder / f"{index}.npy", array)

    folder = made_once(context.request.scratch_dir / data.manifest.files[TABLE_FILE].sha256, write)
    arrays = [mapped(path) for path in sorted(folder.iterdir())]
    return encoding.feed(arrays, inputs, context.hardware)


def prediction_feed(data: LocalDataset, inputs: Inputs, hardware: Hardware) -> Feed:
    encoding = _ENCODINGS[type(inputs)]
    arrays = encoding.encode(read_columns(data), inputs)
    return encoding.feed([torch.tensor(array) for array in arrays], inputs, hardware)


def read_columns(data: LocalDataset, names: list[str] | None = None) -> pa.Table:
    # Not `read_table`, which takes a dot in a name for a path into a nested column.
    with pq.ParquetFile(data.files[TABLE_FILE]) as file:
        return file.read(names)
