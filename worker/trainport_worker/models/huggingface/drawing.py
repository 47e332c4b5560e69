"""Draws the weights that a repository lacks, the same on every device and under every strategy."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def initialize(model: Any, names: Collection[str], dtype: torch.dtype) -> None:
    """Draw these weights and compute the buffers that no file holds, as a `dtype` model would."""
    saved = model.state_dict(keep_vars=True)
    unsaved = {name: each for name, each in model.named_buffers() if name not in saved}
    anew: dict[str, Tensor] = {name: saved[name] for name in names} | unsaved
    owners = {model.get_submodule(name.rpartition(".")[0]) for name in anew}
    # transformers skips whatever has this mark.
    for module in model.modules():
        module._is_hf_initialized = module not in owners
    for tensor in saved.values():
        tensor._is_hf_initialized = True
    for tensor in anew.values():
        tensor._is_hf_initialized = False  # type: ignore[attr-defined]
    for tensor in (*anew.values(), *model.buffers()):
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            tensor.data = tensor.data.to(dtype)
    with on_cpu(anew.values()):
        model.initialize_weights()


@contextmanager
def on_cpu(tensors: Iterable[Tensor]) -> Iterator[None]:
    """What a GPU draws depends on its type, and ranks do not exchange their first weights."""
    homes = {tensor: tensor.device for tensor in tensors if tensor.is_cuda}
    for tensor in homes:
        tensor.data = tensor.data.cpu()
    yield
    for tensor, home in homes.items():
        tensor.data = tensor.data.to(home)
