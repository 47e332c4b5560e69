"""Measures what share of a step the ranks spend waiting for each other's gradients."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from trainport_worker.runtime.hardware import Hardware, Moment

_SAMPLE_SECONDS = 0.25
_LEAST_STEPS_APART = 4
# DDP lays out its buckets anew in the second step.
_WARM_UP_STEPS = 2


class ExchangeMeter:
    """Now and then it times one step, from this rank's last gradient to the end of the exchange.

    So whatever the exchange does while gradients are still being computed costs nothing here.
    """

    def __init__(self, trained: list[nn.Parameter], hardware: Hardware) -> None:
        self._samples = 0
        self._trained = trained
        self._hardware = hardware
        self._waited_seconds = 0.0
        self._steps = -_WARM_UP_STEPS
        self._next_step = 0
        self._sampled_at = -math.inf
        self._last_gradient: Moment | None = None

    def is_due(self) -> bool:
        """Call it once for each step."""
        self._steps += 1
        is_late = self._steps > self._next_step
        return is_late and time.monotonic() - self._sampled_at >= _SAMPLE_SECONDS

    @contextmanager
    def sample(self) -> Iterator[None]:
        self._note_gradient()  # A rank without a micro-batch waits from the start.
        with ExitStack() as hooks:
            for weights in self._trained:
                hooks.enter_context(weights.register_post_accumulate_grad_hook(self._note_gradient))
            yield
        assert self._last_gradient is not None
        self._waited_seconds += self._hardware.seconds_since(self._last_gradient)
        self._samples += 1
        self._sampled_at, self._next_step = time.monotonic(), self._steps + _LEAST_STEPS_APART

    def share_of(self, step_seconds: float) -> float | None:
        """From all samples so far, as a short epoch may have none of its own."""
        return (
            min(1, self._waited_seconds / self._samples / step_seconds) if self._samples else None
        )

    def _note_gradient(self, *_: object) -> None:
        self._last_gradient = self._hardware.now()
