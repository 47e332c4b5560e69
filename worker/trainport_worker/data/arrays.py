"""Arrays, which are fed as they are."""

import numpy as np
import pyarrow as pa
from torch import Tensor

from trainport.manifest import X_FILE, Y_FILE
from trainport.metadata import ArrayInputs, Inputs
from trainport_worker.data.dataset import Feed, Store, mapped
from trainport_worker.data.uploads import Upload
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


class Arrays(Upload):
    names = ("arrays",)

    def read_targets(self, upload: LocalDataset) -> pa.ChunkedArray:
        targets = np.load(upload.files[Y_FILE])
        return pa.chunked_array([targets.astype(float) if targets.dtype.kind == "f" else targets])

    def fit(self, upload: LocalDataset, rows: Tensor) -> Inputs:
        return ArrayInputs(shape=_row_shape(upload))

    def training_feed(self, upload: LocalDataset, inputs: Inputs) -> Feed:
        return ArrayFeed(mapped(upload.files[X_FILE]), self.context.hardware)

    @staticmethod
    def prediction_feed(upload: LocalDataset, inputs: Inputs, hardware: Hardware) -> Feed:
        assert isinstance(inputs, ArrayInputs)
        if (shape := _row_shape(upload)) != inputs.shape:
            message = f"Each row has the shape {shape}. Give rows of the shape {inputs.shape}."
            raise JobFailure("invalid_input", message)
        return ArrayFeed(mapped(upload.files[X_FILE]), hardware)

    def hash_rows(self, upload: LocalDataset) -> np.ndarray:
        rows = np.asarray(np.load(upload.files[X_FILE], mmap_mode="r"))
        return np.fromiter((hash(row.tobytes()) for row in rows), np.int64)


def _row_shape(data: LocalDataset) -> list[int]:
    assert data.manifest.arrays is not None
    return data.manifest.arrays.x_shape[1:] or [1]
