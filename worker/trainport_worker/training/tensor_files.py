"""Writes and reads safetensors files a tensor at a time, so that none is ever whole in memory."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Deferred:
    """A tensor that is read or gathered only when its turn comes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    load: Callable[[], Tensor]


Tensors = dict[str, Tensor]
Writable = Mapping[str, Tensor | Deferred]


def loaded(tensor: Tensor | Deferred) -> Tensor:
    return tensor.load() if isinstance(tensor, Deferred) else tensor


def snapshot(tensors: Mapping[str, Tensor]) -> Tensors:
    """Copies on the CPU."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def in_file_order(tensors: Writable) -> list[str]:
    """The widest types come first, so that each tensor is aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))


def write_tensors(path: Path, tensors: Writable, metadata: dict[str, str]) -> None:
    """The library's own writer wants them all at once, contiguous and on the CPU."""
    header: dict[str, object] = {"__metadata__": metadata}
    names, end = in_file_order(tensors), 0
    for name in names:
        dtype, shape = tensors[name].dtype, torch.Size(tensors[name].shape)
        start, end = end, end + shape.numel() * dtype.itemsize
        header[name] = {"dtype": _name_of(dtype), "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in names:
            flat = loaded(tensors[name]).detach().cpu().flatten()
            if flat.numel():
                # A single value may have any stride.
                values = flat.contiguous().as_strided(flat.shape, (1,))
                file.write(values.view(torch.uint8).numpy().data)


def read_deferred(path: Path) -> dict[str, Deferred]:
    """Each is mapped anew when it is loaded, so what has been read does not stay in memory."""

    def read(name: str) -> Tensor:
        with safe_open(path, framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    mapped = load_file(path).items()
    return {name: Deferred(t.dtype, tuple(t.shape), partial(read, name)) for name, t in mapped}


@cache
def _name_of(dtype: torch.dtype) -> str:
    sample = save({"": torch.empty(0, dtype=dtype)})
    return str(json.loads(sample[_LENGTH_BYTES:])[""]["dtype"])
