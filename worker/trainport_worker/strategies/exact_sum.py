"""Adds up micro-batches' gradients so that their order and their ranks leave no trace."""

import torch
from torch import Tensor, nn

from trainport_worker.runtime.group import RankGroup


class ExactGradientSum:
    """Sums fp32 gradients in fp64, whose 29 spare bits absorb the rounding of any order.

    It takes the place of DDP's reducer, whose buckets would round each rank's part to fp32.
    """

    def __init__(self, trained: list[nn.Parameter], group: RankGroup) -> None:
        self._parameters = trained
        self._group = group
        sizes = [weights.numel() for weights in self._parameters]
        device = self._parameters[0].device
        self._flat = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
        self._sums = [
            part.as_strided(weights.shape, torch.empty_like(weights, device="meta").stride())
            for part, weights in zip(self._flat.split(sizes), self._parameters, strict=True)
        ]
        self._used = [False] * len(sizes)

    def take_micro_batch(self) -> None:
        for index, weights in enumerate(self._parameters):
            if weights.grad is not None:
                self._sums[index].add_(weights.grad)
                self._used[index] = True
                weights.grad = None

    def finish(self) -> None:
        """Give each parameter the whole batch's gradient. Every rank must enter."""
        self._group.sum_(self._flat)
        # A gradient that no micro-batch made stays absent, since a zero would set off weight decay.
        used = self._group.sum_(torch.tensor(self._used, dtype=torch.int32)).tolist()
        for weights, total, is_used in zip(self._parameters, self._sums, used, strict=True):
            if is_used:
                weights.grad = torch.empty_like(weights).copy_(total)
        self._flat.zero_()
        self._used = [False] * len(used)


class ExactShardSum:
    """The same for one unit under FSDP, which calls it with each micro-batch's reduced fp64 shard.

    FSDP rounds that to fp32 and adds it to the gradient, so it gets zeros until the sum is whole.
    Every call must bring the same parameters, which `Lockstep` sees to.
    """

    def __init__(self) -> None:
        self.is_last = False
        self._sum: Tensor | None = None

    def __call__(self, reduced: Tensor) -> None:
        if reduced.is_cuda:
            # FSDP made it on another stream, which could hand it to the next block too soon.
            reduced.record_stream(torch.cuda.current_stream(reduced.device))
        if self._sum is not None:
            reduced.add_(self._sum)
        self._sum = None if self.is_last else reduced.clone()
        if not self.is_last:
            reduced.zero_()
