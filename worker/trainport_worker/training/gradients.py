"""Computes a batch's gradient from its micro-batches, with the same result under every strategy."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from trainport.spec import ResolvedSpec
from trainport_worker.data.dataset import Batch, Dataset
from trainport_worker.runtime.seeds import derive_seed, seed_python
from trainport_worker.strategies.strategy import Strategy
from trainport_worker.tasks.task import Task
from trainport_worker.training.batch_norm import BatchNorms


class LocalSums(NamedTuple):
    """A rank's part of a summed loss and of its weight. Both may still be on the device."""

    loss: Tensor | float = 0.0
    weight: Tensor | float = 0.0

    def plus(self, other: "LocalSums") -> "LocalSums":
        return LocalSums(self.loss + other.loss, self.weight + other.weight)


class Share(NamedTuple):
    """A micro-batch that a rank has been dealt."""

    number: int
    indices: Tensor
    counts: bool = True


class Gradients:
    def __init__(self, spec: ResolvedSpec, task: Task, strategy: Strategy) -> None:
        self.micro_batch_size = spec.micro_batch_size or spec.batch_size
        self._seed = spec.seed
        self._runs_code = spec.runs_code
        self._task = task
        self._strategy = strategy
        self._model = strategy.model
        self._group = strategy.group
        self._batch_norms = BatchNorms(strategy.module)

    def train(self) -> None:
        self._strategy.module.train()
        if not self._model.runs_users_code:
            self._batch_norms.hold_frozen()

    def upcoming(self, batches: Iterator[Tensor]) -> Iterator[Tensor]:
        """The rows that `compute` will load on this rank for these batches, in that order."""
        return (share.indices for batch in batches for share in self._deal(self._cut(batch)))

    def compute(
        self, dataset: Dataset, batch: Tensor, step: int, scale: Callable[[Tensor], Tensor]
    ) -> LocalSums:
        """Leave the gradient of the batch's mean loss in the model. Every rank must enter."""
        task, strategy, micro_batches = self._task, self._strategy, self._cut(batch)
        dataset.step = step
        shares, weight = self._deal(micro_batches), task.weight(dataset, batch)
        # Until a weight that is not known ahead has been counted, an estimate stands in for it.
        estimate = weight or len(batch) * task.usual_row_weight
        factor = strategy.gradient_divisor / estimate
        local_loss: Tensor | float = 0.0
        local_weight: Tensor | float = (weight or 0.0) if self._group.is_leader else 0.0
        single_rows = self._batch_norms and self._leaves_a_single_row(micro_batches)
        if single_rows:
            self._group.copy_from_leader_(self._model.module.buffers())
        normalising = self._batch_norms.allowing_single_rows() if single_rows else nullcontext()
        with strategy.batch(), normalising:
            for share in shares:
                inputs, targets = self._load(dataset, share, step)
                self._batch_norms.track(share.number == 0 and self._group.is_leader)
                with strategy.micro_batch(is_last=share is shares[-1]):
                    loss = task.loss_sum(strategy.forward(inputs), targets)
                    penalty = self._model.penalty(*inputs)
                    total = loss if penalty is None else loss + penalty
                    strategy.backward(scale(total * (factor * share.counts)))
                if share.counts:
                    local_loss = loss.detach().double() + local_loss
                if share.counts and weight is None:
                    local_weight = task.loaded_weight(targets).double() + local_weight
        if weight is None:
            self._reweigh(estimate, local_weight)
        return LocalSums(local_loss, local_weight)

    def _cut(self, batch: Tensor) -> tuple[Tensor, ...]:
        """The fewest micro-batches that fit, as even as can be, the larger ones first."""
        return batch.tensor_split(math.ceil(len(batch) / self.micro_batch_size))

    def _deal(self, micro_batches: tuple[Tensor, ...]) -> list[Share]:
        # Number 0 goes last, so that no other sees its update of the running statistics.
        numbers = reversed(range(self._group.rank, len(micro_batches), self._group.size))
        shares = [Share(number, micro_batches[number]) for number in numbers]
        passes = int(self._strategy.needs_every_backward)
        if self._strategy.needs_every_pass:
            passes = math.ceil(len(micro_batches) / self._group.size)
        return shares + [Share(0, micro_batches[0], counts=False)] * (len(shares) < passes)

    def _load(self, dataset: Dataset, share: Share, step: int) -> Batch:
        """It leaves the generators as the forward pass is to find them, on any rank."""
        # The word is part of every seed, so a stored checkpoint resumes exactly only with it.
        seed = derive_seed(self._seed, "piece", step, share.number)
        self._strategy.hardware.seed(seed)
        loaded = self._task.load(dataset, share.indices, training=True)
        if self._runs_code:
            seed_python(seed)
        return loaded

    def _reweigh(self, estimate: float, local_weight: Tensor | float) -> None:
        """On the device, so that the step need not wait for it."""
        global_weight = torch.zeros((), dtype=torch.float64, device=self._strategy.device)
        self._group.sum_(global_weight.add_(local_weight))
        trained = self._strategy.trained.values()
        if gradients := [each.grad for each in trained if each.grad is not None]:
            torch._foreach_mul_(gradients, (estimate / global_weight.clamp(min=1)).float())

    def _leaves_a_single_row(self, micro_batches: tuple[Tensor, ...]) -> bool:
        sizes = {len(micro_batches[0]), len(micro_batches[-1])}
        return any(self._strategy.smallest_forward(size) == 1 for size in sizes)
