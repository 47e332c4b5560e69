"""Computes one batch's gradient under `single`, `dp` or `ddp`, with the same result under each."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainport.metadata import ModelMetadata
from trainport.spec import ResolvedSpec, Strategy
from trainport_worker.data.source import Source
from trainport_worker.runtime.group import RankGroup
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.seeds import derive_seed, seed_python
from trainport_worker.tasks.objectives import Objective
from trainport_worker.training.batch_norm import BatchNorms
from trainport_worker.training.exact_sum import ExactGradientSum
from trainport_worker.training.exchange import ExchangeMeter
from trainport_worker.training.wrappers import as_called


def cut(rows: Tensor, micro_batch_size: int) -> tuple[Tensor, ...]:
    """The fewest pieces of at most `piece_size` rows, as even as can be, the larger ones first."""
    return rows.tensor_split(math.ceil(len(rows) / micro_batch_size))


class ParallelModel:
    def __init__(
        self,
        model: nn.Module,
        metadata: ModelMetadata,
        spec: ResolvedSpec,
        strategy: Strategy,
        devices: int,
        hardware: Hardware,
        group: RankGroup,
    ) -> None:
        self.plain = model
        self.micro_batch_size = spec.micro_batch_size or spec.batch_size
        self._seed = spec.seed
        self._runs_code = spec.runs_code
        self._hardware = hardware
        self._group = group
        self._replicas = devices if strategy == "dp" else 1
        self._is_custom = spec.model.name == "custom"

        # Users' models count on the usual layout, in `x.view(-1, n)` above all.
        hardware.place(model, replicated=strategy == "dp", as_it_is=self._is_custom)
        module = as_called(model, metadata, spec, hardware)
        if spec.compile:
            module.compile()
        if strategy == "dp":
            module = hardware.replicate(module, devices, spec.parallel.dp_api)
        self._local = module
        self._penalty = None if self._is_custom else getattr(model, "penalty", None)
        self._batch_norms = BatchNorms(module)
        self._exact_sum = ExactGradientSum(model, group) if spec.deterministic else None
        self._meter = ExchangeMeter(model, hardware) if group.size > 1 else None
        self._ddp: DistributedDataParallel | None = None
        if strategy == "ddp" and not spec.deterministic:
            find_unused = spec.model.name in ("huggingface", "custom")
            self._ddp = hardware.distribute(module, find_unused=find_unused)
        elif self._is_custom:
            # As DDP does, in case the user's code drew from a generator that nobody seeded.
            group.copy_from_leader_(model.state_dict().values())

    def train(self) -> None:
        self._local.train()
        if not self._is_custom:
            self._batch_norms.hold_frozen()

    def eval(self) -> None:
        """Every rank must enter."""
        self._group.copy_from_leader_(self.plain.buffers())
        self._local.eval()

    def predict(self, inputs: tuple[Tensor, ...]) -> Any:
        return self._local(*inputs)

    def expect(self, source: Source, batch: Tensor) -> None:
        """Let a source that has to read from disk begin on this rank's part of a coming batch."""
        if len(batch):
            pieces = cut(batch, self.micro_batch_size)
            for piece in pieces[self._group.rank :: self._group.size]:
                source.expect(piece)

    def backward(
        self,
        source: Source,
        batch: Tensor,
        step: int,
        objective: Objective,
        scale: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor | float, float]:
        """Leave the gradient of the batch's mean loss in the model. Every rank must enter.

        Returns the sum of this rank's losses, and the weight of the whole batch.
        """
        meter = self._meter if self._group.is_leader else None
        with meter.sample() if meter and meter.is_due() else nullcontext():
            return self._backward(source, batch, step, objective, scale)

    def exchange_share(self, step_seconds: float) -> float | None:
        if self._meter:
            return self._meter.share_of(step_seconds)
        # On GPUs DataParallel gathers the gradients inside autograd; on a CPU they are shared.
        return None if self._replicas > 1 and self._hardware.device.type == "cuda" else 0.0

    def _backward(
        self,
        source: Source,
        batch: Tensor,
        step: int,
        objective: Objective,
        scale: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor | float, float]:
        pieces = cut(batch, self.micro_batch_size)
        weight = objective.weight(source, batch)
        # DDP divides the sum of the ranks' gradients by their number.
        factor = (self._group.size if self._ddp else 1) / weight
        # Piece 0 goes last, so that no other piece sees its update of the running statistics.
        mine = [(index, factor) for index in range(self._group.rank, len(pieces), self._group.size)]
        mine.reverse()
        if self._ddp and not mine:
            # DDP's exchange needs a backward pass from everyone.
            mine = [(0, 0.0)]

        single_rows = self._batch_norms and self._leaves_a_single_row(pieces)
        if single_rows:
            self._group.copy_from_leader_(self.plain.buffers())
        local_loss: Tensor | float = 0.0
        with self._batch_norms.allowing_single_rows() if single_rows else nullcontext():
            for index, factor in mine:
                is_last = index == mine[-1][0]
                inputs, targets = self._load(source, pieces[index], step, index)
                self._batch_norms.track(index == 0 and self._group.is_leader)
                with self._ddp.no_sync() if self._ddp and not is_last else nullcontext():
                    loss = objective.loss_sum((self._ddp or self._local)(*inputs), targets)
                    total = loss + self._penalty(*inputs) if self._penalty else loss
                    scale(total * factor).backward()
                if self._exact_sum:
                    self._exact_sum.take_piece()
                if factor:
                    local_loss = loss.detach().double() + local_loss
        if self._exact_sum:
            self._exact_sum.finish()
        return local_loss, weight

    def _load(
        self, source: Source, piece: Tensor, step: int, index: int
    ) -> tuple[tuple[Tensor, ...], Any]:
        """It leaves the generators as the piece's forward pass is to find them, on any rank."""
        seed = derive_seed(self._seed, "piece", step, index)
        self._hardware.seed(seed)
        loaded = source.load(piece, training=True)
        if self._runs_code:
            seed_python(seed)
        return loaded

    def _leaves_a_single_row(self, pieces: tuple[Tensor, ...]) -> bool:
        """Whether a piece has one row, or will have once `dp` has cut it again with `chunk`."""
        sizes = {len(pieces[0]), len(pieces[-1])}
        return any((size - 1) % math.ceil(size / self._replicas) == 0 for size in sizes)
