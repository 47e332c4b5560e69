"""The interface of a strategy. With nothing overridden, it trains on one device."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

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
        """What this rank can call without the others."""
        self.trained = list(model.trained_parameters().values())
        is_exact = request.spec.deterministic
        self._exact_sum = ExactGradientSum(self.trained, group) if is_exact else None
        self.gradient_divisor = 1
        """What the exchange divides the sum of the ranks' gradients by."""
        self.needs_every_backward = False
        """Whether a rank that is dealt no micro-batch must still make a backward pass."""

    def place(self) -> None:
        self.model.place(self.device, channels_last=True)

    def wrap(self, module: nn.Module) -> nn.Module:
        return module

    def forward(self, inputs: tuple[Tensor, ...]) -> Any:
        """A training pass, inside `micro_batch`."""
        return self.module(*inputs)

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
        return nn.utils.clip_grad_norm_(self.trained, max_norm)

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([w.grad for w in self.trained if w.grad is not None])

    def weights(self) -> dict[str, Tensor]:
        """The model's saved state, whole, under its plain names."""
        return self.model.saved_state()

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        self.model.load_saved_state(weights)

    def smallest_forward(self, rows: int) -> int:
        """The fewest rows that the model sees at once, of a micro-batch with so many."""
        return rows

    def exchange_share(self, step_seconds: float) -> float | None:
        """The share of a step spent waiting for gradients; None if that is not known."""
        return 0.0
