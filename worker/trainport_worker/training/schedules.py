"""The learning rate as a pure function of the step, so that a resume has no state to restore."""

import math
from typing import NamedTuple, assert_never

from trainport.spec import ResolvedSpec

# The shape of torch's OneCycleLR with its defaults.
_ONE_CYCLE_RISE = 0.3
_ONE_CYCLE_START = 1 / 25
_ONE_CYCLE_END = _ONE_CYCLE_START / 1e4


class Length(NamedTuple):
    steps_per_epoch: int
    steps: int

    @classmethod
    def of(cls, spec: ResolvedSpec, rows: int) -> "Length":
        steps_per_epoch = math.ceil(rows / spec.batch_size)
        steps = spec.epochs * steps_per_epoch
        return cls(steps_per_epoch, min(steps, spec.max_steps or steps))

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)


def learning_rate(spec: ResolvedSpec, step: int, length: Length) -> float:
    """The rate of step `step`, counted from 0."""
    schedule, peak = spec.schedule, spec.optimizer.lr
    (steps_per_epoch, steps), warmup = length, schedule.warmup_steps
    if schedule.name == "one_cycle":
        top = (warmup or _ONE_CYCLE_RISE * steps) - 1
        if step < top:
            return peak * _ease(_ONE_CYCLE_START, 1, step / top)
        return peak * _ease(1, _ONE_CYCLE_END, (step - top) / max(steps - 1 - top, 1))
    if step < warmup:
        return peak * (step + 1) / warmup
    match schedule.name:
        case "constant":
            return peak
        case "cosine":
            return peak * _ease(1, 0, (step - warmup) / (steps - warmup))
        case "step":
            assert schedule.gamma is not None
            assert schedule.step_epochs is not None
            return peak * schedule.gamma ** (step // steps_per_epoch // schedule.step_epochs)
    assert_never(schedule.name)


def _ease(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2
