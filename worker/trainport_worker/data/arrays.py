"""Arrays, which are fed as they are."""

import numpy as np
import pyarrow as pa
from torch import Tensor

from trainport.manifest import X_FILE, Y_FILE
from trainport.metadata import ArrayInputs, Inputs
from trainport_worker.data.context import Context
from trainport_worker.data.source import Feed, Store, mapped
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import LocalDataset

# torch can hold these, and that is nearly all it can do with them.
_BARELY_SUPPORTED = ("uint16", "uint32", "uint64")


class ArrayFeed(Feed):
    def __init__(self, rows: Tensor, hardware: Hardware) -> None:
        if str(rows.dtype).removeprefix("torch.") in _BARELY_SUPPORTED:
            rows = rows.float()
        self._rows = Store(rows.unsqueeze(1) if rows.dim() == 1 else rows, hardware)

    def take(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        return (self._rows.take(indices).float(),)


def read_targets(data: LocalDataset, context: Context) -> pa.ChunkedArray:
    targets = np.load(data.files[Y_FILE])
    return pa.chunked_array([targets.astype(float) if targets.dtype.kind == "f" else targets])


def fit(data: LocalDataset, rows: Tensor, context: Context) -> Inputs:
    return ArrayInputs(shape=_row_shape(data))


def training_feed(data: LocalDataset, inputs: Inputs, context: Context) -> Feed:
    return ArrayFeed(mapped(data.files[X_FILE]), context.hardware)


def prediction_feed(data: LocalDataset, inputs: Inputs, hardware: Hardware) -> Feed:
    assert isinstance(inputs, ArrayInputs)
    if _row_shape(data) != inputs.shape:
        raise JobFailure(
            "invalid_input",
            f"Each row has the shape {_row_shape(data)}. Give rows of the shape {inputs.shape}.",
        )
    return ArrayFeed(mapped(data.files[X_FILE]), hardware)


def _row_shape(data: LocalDataset) -> list[int]:
    assert data.manifest.arrays is not None
    return data.manifest.arrays.x_shape[1:] or [1]
