"""Rows of ids that differ in length, stored end to end."""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

_TEXTS_AT_ONCE = 4096


def texts(column: pa.ChunkedArray) -> Iterator[list[str]]:
    """A column's texts, some at a time. A missing value is an empty text."""
    for start in range(0, len(column), _TEXTS_AT_ONCE):
        yield column.slice(start, _TEXTS_AT_ONCE).cast(pa.string()).fill_null("").to_pylist()


def pack(rows: Iterable[list[int]]) -> list[np.ndarray]:
    # The leading zero gives `unpack` something to read for padding.
    ids, ends = array("i", [0]), array("q", [1])
    for row in rows:
        ids.extend(row)
        ends.append(len(ids))
    return [np.asarray(ids), np.asarray(ends)]


def unpack(arrays: list[Tensor], indices: Tensor) -> tuple[Tensor, Tensor]:
    """These rows padded with zeros to the longest, and a mask of what is not padding."""
    ids, ends = arrays
    starts = ends[indices].unsqueeze(1)
    lengths = ends[indices + 1].unsqueeze(1) - starts
    places = torch.arange(max(1, int(lengths.max())))
    mask = places < lengths
    return ids[(starts + places) * mask].long(), mask


def longest(arrays: list[Tensor], micro_batches: Tensor) -> Tensor:
    """The length that each line of indices is padded to."""
    return arrays[1].diff()[micro_batches].amax(1)
