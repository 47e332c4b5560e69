"""Arrays, which are fed as they are."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainport.defaults.parts import some
from trainport.manifest import X_FILE, Y_FILE
from trainport.metadata import ArrayInputs, Inputs
from trainport_worker.data.dataset import Feed, Store, mapped
from trainport_worker.data.uploads import Upload
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import LocalDataset

# torch can hold these, and that is nearly all it can do with them.
_BARELY_SUPPORTED = ("uint16", "uint32", "uint64")
_ROWS_AT_ONCE = 1024


class ArrayFeed(Feed):
    def __init__(self, rows: Tensor, inputs: ArrayInputs, hardware: Hardware) -> None:
        if str(rows.dtype).removeprefix("torch.") in _BARELY_SUPPORTED:
            rows = rows.float()
        self._rows = Store(rows.unsqueeze(1) if rows.dim() == 1 else rows, hardware)
        self._places = torch.tensor(list(inputs.constant), dtype=torch.long).to(hardware.device)
        self._values = torch.tensor(list(inputs.constant.values())).to(hardware.device)

    def take(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        rows = self._rows.take(indices).float()
        if len(self._places):
            rows.index_copy_(1, self._places, self._values.expand(len(rows), -1))
        return (rows,)


class Arrays(Upload):
    names = ("arrays",)

    def read_targets(self, upload: LocalDataset) -> pa.ChunkedArray:
        targets = np.load(upload.files[Y_FILE])
        return pa.chunked_array([targets.astype(float) if targets.dtype.kind == "f" else targets])

    def fit(self, upload: LocalDataset, rows: Tensor) -> Inputs:
        x = np.load(upload.files[X_FILE], mmap_mode="r")
        constant = _constant_places(x, rows) if x.ndim == 2 else {}
        if constant:
            self.context.warn(
                "constant_columns",
                f"The training rows have no two different values in "
                f"{some([f'x[:, {place}]' for place in constant])}, so a value there has no effect "
                "on a prediction. Leave such columns out, or add rows that differ.",
            )
        return ArrayInputs(shape=_row_shape(upload), constant=constant)

    def training_feed(self, upload: LocalDataset, inputs: Inputs) -> Feed:
        assert isinstance(inputs, ArrayInputs)
        return ArrayFeed(mapped(upload.files[X_FILE]), inputs, self.context.hardware)

    @staticmethod
    def prediction_feed(upload: LocalDataset, inputs: Inputs, hardware: Hardware) -> Feed:
        assert isinstance(inputs, ArrayInputs)
        if (shape := _row_shape(upload)) != inputs.shape:
            message = f"Each row has the shape {shape}. Give rows of the shape {inputs.shape}."
            raise JobFailure("invalid_input", message)
        return ArrayFeed(mapped(upload.files[X_FILE]), inputs, hardware)

    def hash_rows(self, upload: LocalDataset) -> np.ndarray:
        rows = np.asarray(np.load(upload.files[X_FILE], mmap_mode="r"))
        return np.fromiter((hash(row.tobytes()) for row in rows), np.int64)


def _constant_places(x: np.ndarray, rows: Tensor) -> dict[int, float]:
    first, places = x[int(rows[0])], np.arange(x.shape[1])
    for some_rows in rows.split(_ROWS_AT_ONCE):
        places = places[(x[np.ix_(some_rows.numpy(), places)] == first[places]).all(axis=0)]
        if not len(places):
            break
    return {int(place): float(first[place]) for place in places}


def _row_shape(data: LocalDataset) -> list[int]:
    assert data.manifest.arrays is not None
    return data.manifest.arrays.x_shape[1:] or [1]
