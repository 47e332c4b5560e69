"""FSDP's two exchanges, for CPU slots.

gloo's all-gather goes through a second buffer of the whole size, and its reduce-scatter is an
all-reduce of a copy. These take half the time.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, Comm, ReduceScatter


class _Allocating(Comm):
    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class GatherByBroadcasts(_Allocating, AllGather):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        parts = output_tensor.view(group.size(), -1)
        parts[group.rank()] = input_tensor
        for sending in [group.broadcast(part, rank) for rank, part in enumerate(parts)]:
            sending.wait()


class SumAtOwners(_Allocating, ReduceScatter):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        assert op == dist.ReduceOp.SUM
        received = torch.empty_like(input_tensor)
        dist.all_to_all_single(received, input_tensor, group=group)
        torch.sum(received.view(group.size(), -1), dim=0, out=output_tensor)
