"""Mixed precision, as a wrapper that goes inside whatever a strategy puts around a model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

AUTOCAST_TYPES = {"fp32": None, "tf32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class WithPrecision(nn.Module):
    """Enters autocast inside the forward pass, since replica threads do not inherit its type."""

    def __init__(self, model: nn.Module, device_type: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self._device_type = device_type
        self._dtype = dtype

    def forward(self, *inputs: Tensor) -> Any:
        with torch.autocast(self._device_type, self._dtype):
            outputs = self.model(*inputs)
        return tree_map_only(Tensor, lambda t: t.float() if t.dtype == self._dtype else t, outputs)


def in_precision(module: nn.Module, precision: str, device: torch.device) -> nn.Module:
    # A job that is checked while it waits has no device yet.
    dtype = AUTOCAST_TYPES["fp32" if precision == "auto" else precision]
    return WithPrecision(module, device.type, dtype) if dtype else module
