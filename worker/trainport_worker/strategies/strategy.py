"""The interface of a strategy. With nothing overridden, it trains on one device."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trainport_worker.models.model import Model
from trainport_worker.runtime.group import RankGroup
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import RankRequest
from trainport_worker.runtime.precision import in_precision
from trainport_worker.runtime.registry import Kind
from trainport_worker.strategies.exact_sum import ExactGradientSum


class Strategy(Kind):
    """Applied to a plain model from outside. It never sees a task, a loss or a row."""

    names: ClassVar[Collection[str]] = ("single",)

    def __init__(
        self, model: Model, request: RankRequest, hardware: Hardware, group: RankGroup
    ) -> None:
        self.model = model
        self.request = request
        self.hardware = hardware
        self.device = hardware.device
        self.group = group
        self.place()
        module = in_precision(model.as_called(), request.spec.precision, self.device)
        if request.spec.compile:
            module.compile()
        self.module = self.wrap(module)
        """What evaluation calls."""
        self.trained = self.optimized_parameters()
        summed = self.summed_exactly()
        self._exact_sum = ExactGradientSum(summed, group) if summed else None
        self.whole_rows: dict[str, int] = {}
        """For the name of each weight that is sharded, how many rows all ranks have together."""
        self.gradient_divisor = 1
        """What the exchange divides the sum of the ranks' gradients by."""
        self.needs_every_backward = False
        """Whether a rank that is dealt no micro-batch must still make a backward pass."""
        self.needs_every_pass = False
        """Whether all ranks must make the same number of passes, in evaluation too."""
        self.fuses_optimizer = True

    def place(self) -> None:
        self.model.place(self.device, channels_last=True)

    def wrap(self, module: nn.Module) -> nn.Module:
        return module

    def optimized_parameters(self) -> dict[str, nn.Parameter]:
        """What this rank's optimizer updates, under the model's names."""
        return self.model.trained_parameters()

    def summed_exactly(self) -> list[nn.Parameter]:
        """Those whose gradients are added up and exchanged here, in fp64."""
        return list(self.trained.values()) if self.request.spec.deterministic else []

    def inspect(self, look: Callable[[], None]) -> None:
        """Run what calls the model's parts by itself. Every rank must make the same calls."""
        look()

    def forward(self, inputs: tuple[Tensor, ...]) -> Any:
        """A training pass, inside `micro_batch`."""
        return self.module(*inputs)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @contextmanager
    def batch(self) -> Iterator[None]:
        """After the block each parameter has the whole batch's gradient. Every rank must enter."""
        yield
        if self._exact_sum:
            self._exact_sum.finish()

    @contextmanager
    def micro_batch(self, *, is_last: bool) -> Iterator[None]:
        """Around one forward and backward pass."""
        yield
        if self._exact_sum:
            self._exact_sum.take_micro_batch()

    def clip_gradients(self, max_norm: float) -> Tensor:
        """Returns their norm as it was."""
        norm = self.gradient_norm()
        nn.utils.clip_grads_with_norm_(self.trained.values(), max_norm, norm)
        return norm

    def gradient_norm(self) -> Tensor:
        """Under a strategy that shards, every rank must enter."""
        gradients = [each.grad for each in self.trained.values() if each.grad is not None]
        return nn.utils.get_total_norm(gradients)

    def grad_scaler(self, *, enabled: bool) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=enabled)

    def weights(self) -> dict[str, Tensor]:
        """This rank's part of the model's saved state, under its plain names."""
        return self.model.saved_state()

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        self.model.load_saved_state(weights)

    def rows_of(self, name: str) -> slice | None:
        """This rank's rows of a weight that is sharded."""
        return self.group.rows_of(self.whole_rows[name]) if name in self.whole_rows else None

    def whole(self, name: str, part: Tensor) -> Tensor:
        """From each rank's part of a weight. Under a strategy that shards, all must enter."""
        return part

    def smallest_forward(self, rows: int) -> int:
        """The fewest rows that the model sees at once, of a micro-batch with so many."""
        return rows

    def exchange_share(self, step_seconds: float) -> float | None:
        """The share of a step spent waiting for gradients; None if that is not known."""
        return 0.0
