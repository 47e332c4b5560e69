"""What lies between the loop and the plain model, whatever the strategy."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainport.metadata import ModelMetadata
from trainport.spec import ResolvedSpec
from trainport_worker.models import for_tensors
from trainport_worker.runtime.hardware import Hardware

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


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


def as_called(
    model: nn.Module, metadata: ModelMetadata, spec: ResolvedSpec, hardware: Hardware
) -> nn.Module:
    module = for_tensors(model, metadata)
    if spec.precision in _HALF_TYPES:
        return WithPrecision(module, hardware.device.type, _HALF_TYPES[spec.precision])
    return module
