"""Turns what a user's dataset yields into batches of tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainport.metadata import CustomInputs, InputTensor
from trainport_worker.runtime.errors import JobFailure

Nest = Tensor | tuple[Tensor, ...] | dict[str, Tensor]
"""An `x` or a `y`, of one row or of a batch."""
Stack = Callable[[list[Tensor]], Tensor]


def as_pair(row: Any) -> tuple[Nest, Nest]:
    if not isinstance(row, tuple | list) or len(row) != 2:
        found = f"{len(row)} values" if isinstance(row, tuple | list) else _kind(row)
        raise JobFailure(
            "user_code",
            f"The dataset yields {found}. Yield a pair (x, y), where x may be a tuple or a dict "
            "of several inputs.",
        )
    return _as_nest(row[0], "x"), _as_nest(row[1], "y")


def collate(rows: Sequence[Any], name: str, stack: Stack) -> Nest:
    first = rows[0]
    if any(_layout(row) != _layout(first) for row in rows):
        raise JobFailure("user_code", f"The rows' {name} differ in their parts. Yield them alike.")
    if isinstance(first, Tensor):
        return stack(_alike(list(rows), name))
    if isinstance(first, dict):
        return {key: stack(_alike([row[key] for row in rows], name)) for key in first}
    return tuple(stack(_alike(list(parts), name)) for parts in zip(*rows, strict=True))


def tensors_of(nest: Nest) -> tuple[Tensor, ...]:
    if isinstance(nest, Tensor):
        return (nest,)
    return tuple(nest.values()) if isinstance(nest, dict) else nest


def each(change: Callable[[Tensor], Tensor], nest: Nest) -> Nest:
    if isinstance(nest, dict):
        return {key: change(tensor) for key, tensor in nest.items()}
    return change(nest) if isinstance(nest, Tensor) else tuple(map(change, nest))


def describe(batch: Nest) -> CustomInputs:
    tensors = tensors_of(batch)
    names = [f"input_{index}" for index in range(len(tensors))]
    if isinstance(batch, Tensor):
        names = ["inputs"]
    elif isinstance(batch, dict):
        names = list(batch)
    described = [
        InputTensor(name=name, dtype=str(t.dtype).removeprefix("torch."), shape=list(t.shape[1:]))
        for name, t in zip(names, tensors, strict=True)
    ]
    if isinstance(batch, Tensor):
        return CustomInputs(form="tensor", tensors=described)
    return CustomInputs(form="dict" if isinstance(batch, dict) else "tuple", tensors=described)


def _as_nest(value: Any, name: str) -> Nest:
    if isinstance(value, Mapping) and value:
        return {str(key): _as_tensor(part, f"{name}[{key!r}]") for key, part in value.items()}
    # A list of numbers is one vector, which torch's own collation would tear apart.
    is_several = isinstance(value, list) and value and isinstance(value[0], Tensor | np.ndarray)
    if is_several or (isinstance(value, tuple) and value):
        return tuple(_as_tensor(part, f"{name}[{index}]") for index, part in enumerate(value))
    return _as_tensor(value, name)


def _as_tensor(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        try:
            if not isinstance(value, np.ndarray | np.generic | int | float | list):
                raise TypeError
            value = torch.from_numpy(np.array(value, order="C"))
        except (TypeError, ValueError):
            is_image = type(value).__module__.startswith("PIL.")
            advice = "Apply torchvision's ToTensor." if is_image else "Turn labels into numbers."
            message = f"The dataset's {name} is {_kind(value)}, not a tensor or numbers. {advice}"
            raise JobFailure("user_code", message) from None
    tensor: Tensor = value.detach()
    # NumPy and Python compute in 64 bits without being asked, and models do not.
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _alike(tensors: list[Tensor], name: str) -> list[Tensor]:
    for other in tensors:
        if other.shape != tensors[0].shape:
            raise JobFailure(
                "user_code",
                f"The dataset's {name} has the shape {tuple(tensors[0].shape)} in one row and "
                f"{tuple(other.shape)} in another. Make them one size, or give the dataset a "
                "method `collate_fn(rows)` that pads them and returns (x, y).",
            )
    return tensors


def _layout(nest: Nest) -> object:
    if isinstance(nest, Tensor):
        return None
    return nest.keys() if isinstance(nest, dict) else len(nest)


def _kind(value: Any) -> str:
    return f"of the type {type(value).__name__}"
