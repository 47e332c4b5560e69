"""Loads a repository's model without reading its weights, so that a rank can read just its part.

Asked for the type that the files are in, transformers leaves each weight as a view of its
memory-mapped file. It still renames and ties them, and reports those that are missing.
"""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor


class StoredWeights:
    def __init__(self, repository: Path) -> None:
        self._tensors = {
            name: tensor
            for path in sorted(repository.glob("model*.safetensors"))
            for name, tensor in load_file(path).items()
            if tensor.is_floating_point()
        }
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self._tensors.values():
            sizes[tensor.dtype] += tensor.numel()
        self.dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)

    def keep_other_types(self, model: Any) -> None:
        """Some files hold a few weights with more bits, which loading has rounded."""
        for name, own in model.state_dict(keep_vars=True).items():
            stored = self._tensors.get(name)
            if stored is not None and stored.dtype != self.dtype and stored.shape == own.shape:
                own.data = stored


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
    model.initialize_weights()
