"""A job's ranks, as one of them sees it. Every rank must make the same calls, in one order."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class RankGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def rows_of(self, total: int) -> slice:
        """This rank's shard of so many rows, as FSDP cuts them. The last ones may be empty."""
        each = math.ceil(total / self.size)
        return slice(min(total, self.rank * each), min(total, (self.rank + 1) * each))

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def copy_from_leader_(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                # An expanded tensor holds one value along that axis, and can be written only so.
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())
                stored = tensor.detach()[once]
                # NCCL refuses any other layout.
                contiguous = stored.contiguous()
                dist.broadcast(contiguous, src=0)
                if contiguous is not stored:
                    stored.copy_(contiguous)
