"""DistributedDataParallel: a process for each device, on one machine or several."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainport_worker.models.model import Model
from trainport_worker.runtime.group import RankGroup
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import RankRequest
from trainport_worker.strategies.exchange import ExchangeMeter
from trainport_worker.strategies.strategy import Strategy


class Distributed(Strategy):
    """Under `deterministic` the exact sum makes the exchange, and torch's reducer is not used."""

    names = ("ddp",)

    def __init__(
        self, model: Model, request: RankRequest, hardware: Hardware, group: RankGroup
    ) -> None:
        super().__init__(model, request, hardware, group)
        trained = list(self.trained.values())
        self._meter = ExchangeMeter(trained, hardware) if group.size > 1 else None
        self._ddp: DistributedDataParallel | None = None
        if not request.spec.deterministic:
            self._ddp = distribute(
                self.module, find_unused=model.may_skip_parameters, agree=model.runs_users_code
            )
            self.gradient_divisor, self.needs_every_backward = group.size, True
        elif model.runs_users_code:
            # As DDP does, in case that code drew from a generator that nobody seeded.
            group.copy_from_leader_(model.module.state_dict().values())

    def forward(self, inputs: tuple[Tensor, ...]) -> Any:
        return (self._ddp or self.module)(*inputs)

    @contextmanager
    def batch(self) -> Iterator[None]:
        meter = self._meter if self.group.is_leader else None
        with meter.sample() if meter and meter.is_due() else nullcontext(), super().batch():
            yield

    @contextmanager
    def micro_batch(self, *, is_last: bool) -> Iterator[None]:
        waiting = self._ddp.no_sync() if self._ddp and not is_last else nullcontext()
        with super().micro_batch(is_last=is_last), waiting:
            yield

    def exchange_share(self, step_seconds: float) -> float | None:
        return self._meter.share_of(step_seconds) if self._meter else 0.0


def distribute(
    module: nn.Module, *, find_unused: bool, agree: bool = False
) -> DistributedDataParallel:
    """Only with `agree` are rank 0's weights sent: others come from the same seed and files."""
    # Only micro-batch 0 updates buffers, so there is nothing to send before each forward pass.
    known = inspect.signature(DistributedDataParallel).parameters
    sync = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    options: dict[str, Any] = {sync: False, "find_unused_parameters": find_unused}
    return DistributedDataParallel(module, gradient_as_bucket_view=True, init_sync=agree, **options)
