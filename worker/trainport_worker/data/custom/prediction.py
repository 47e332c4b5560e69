"""Rows for a model that was trained on a custom dataset: each an `x` as the dataset gave it."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainport.metadata import CustomInputs, InputTensor
from trainport_worker.runtime.errors import JobFailure

ROWS_AT_ONCE = 64

Row = tuple[Tensor, ...]


def from_json(path: Path, inputs: CustomInputs) -> Iterator[Row]:
    """In batches. Rows may differ in length, and only those that agree go together."""
    rows = (_row(x, inputs, index) for index, x in enumerate(json.loads(path.read_bytes())))
    for _, group in groupby(rows, key=lambda row: [tensor.shape for tensor in row]):
        alike = list(group)
        for start in range(0, len(alike), ROWS_AT_ONCE):
            yield tuple(map(torch.stack, zip(*alike[start : start + ROWS_AT_ONCE], strict=True)))


def from_array(path: Path, inputs: CustomInputs) -> Iterator[Row]:
    array = np.load(path, mmap_mode="r")
    for start in range(0, len(array), ROWS_AT_ONCE):
        yield (_tensor(array[start : start + ROWS_AT_ONCE], inputs.tensors[0], "x", axes=1),)


def _row(x: Any, inputs: CustomInputs, index: int) -> Row:
    names = [tensor.name for tensor in inputs.tensors]
    if inputs.form == "tensor":
        parts = [x]
    elif inputs.form == "dict" and isinstance(x, dict) and x.keys() >= set(names):
        parts = [x[name] for name in names]
    elif inputs.form == "tuple" and isinstance(x, list) and len(x) == len(names):
        parts = x
    else:
        wanted = f"an object with {names}" if inputs.form == "dict" else f"a list of {len(names)}"
        message = f"Row {index} is not like the dataset's x. Give {wanted}, one for each input."
        raise JobFailure("invalid_input", message)
    pairs = zip(parts, inputs.tensors, strict=True)
    return tuple(_tensor(part, wanted, f"Row {index}") for part, wanted in pairs)


def _tensor(values: Any, wanted: InputTensor, where: str, axes: int = 0) -> Tensor:
    dtype = getattr(torch, wanted.dtype)
    try:
        array = np.array(values)
    except ValueError:
        array = np.array(None)
    is_numbers = array.dtype.kind in "biuf" and array.ndim == axes + len(wanted.shape)
    if not is_numbers or not (dtype.is_floating_point or (array % 1 == 0).all()):
        raise JobFailure(
            "invalid_input",
            f"{where} does not fit {wanted.name!r}. Give numbers of the type {wanted.dtype}, "
            f"nested like the shape {wanted.shape}.",
        )
    return torch.from_numpy(array).to(dtype)
