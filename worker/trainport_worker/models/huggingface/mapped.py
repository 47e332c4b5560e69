"""Loads a repository's model without reading its weights, so that a rank can read just its part.

Asked for the type that the files are in, transformers leaves each weight as a view of its
memory-mapped file. It still renames and ties them, and reports those that are missing.
"""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file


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
