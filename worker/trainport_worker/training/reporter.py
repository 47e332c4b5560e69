"""What rank 0 tells the job's readers."""

import math
import time

from trainport.protocol import EpochEnded, Progressed, Started, Stepped
from trainport.resources import Check, Epoch, Progress, StepPoint
from trainport.spec import ResolvedSpec
from trainport_worker.runtime.channel import Channel
from trainport_worker.training.advice import Advisor
from trainport_worker.training.schedules import Length
from trainport_worker.training.state import LossSums, RunState

# Reports start out lively and slow with the run's age, so that a week's log stays small.
_LONGEST_SECONDS = 10.0
_PROGRESS_SECONDS, _PROGRESS_SHARE_OF_AGE = 0.5, 1 / 60
_POINT_SECONDS, _POINT_SHARE_OF_AGE = 0.3, 1 / 300


class Reporter:
    def __init__(
        self, channel: Channel, spec: ResolvedSpec, state: RunState, length: Length, ranks: int
    ) -> None:
        self._channel = channel
        self._spec = spec
        self._state = state
        self._length = length
        self._advisor = Advisor(spec, ranks, channel.warn)
        self._first_step = state.step
        self._started_at = self._reported_at = self._reported_epoch_at = time.monotonic()
        self._pointed_at = -math.inf
        self._loss: float | None = None

    def started(self, check: Check | None, hub_commit: str | None) -> None:
        done, progress = self._state.epochs_done, self._progress()
        self._channel.send(
            Started(epochs_done=done, progress=progress, check=check, hub_commit=hub_commit)
        )
        self._advisor.consider_length(self._length.steps)

    def progressed(self, *, force: bool = False) -> None:
        if force or self._is_due(self._reported_at, _PROGRESS_SECONDS, _PROGRESS_SHARE_OF_AGE):
            self._reported_at = time.monotonic()
            self._channel.send(Progressed(progress=self._progress()))

    def wants_point(self, is_validated: bool) -> bool:
        """Whether the step that has just been counted is to be a point of the curve."""
        step, spec = self._state.step, self._spec
        is_asked = bool(spec.log_every_steps or spec.validate_every_steps)
        if step == self._length.steps or (is_validated and is_asked):
            return True
        if spec.log_every_steps:
            return step % spec.log_every_steps == 0
        # The end of an epoch is one too, unless epochs take less time than lies between points.
        is_slow = self._is_due(self._reported_epoch_at, _POINT_SECONDS, 0)
        return (is_validated and is_slow) or self._is_due(
            self._pointed_at, _POINT_SECONDS, _POINT_SHARE_OF_AGE
        )

    def point(self, record: Epoch) -> None:
        state, sums = self._state, self._state.since_point
        self._loss = sums.mean
        point = StepPoint(
            step=state.step,
            epoch=record.epoch,
            loss=self._loss,
            lr=record.lr,
            grad_norm=state.grad_norm,
            val_loss=record.val_loss,
            metrics=record.metrics,
        )
        state.since_point, self._pointed_at = LossSums(), time.monotonic()
        self._channel.send(Stepped(point=point))

    def epoch_ended(self, record: Epoch) -> None:
        self._reported_at = self._reported_epoch_at = time.monotonic()
        self._channel.send(EpochEnded(epoch=record, progress=self._progress()))
        self._advisor.consider(record)

    def _is_due(self, last: float, shortest: float, share_of_age: float) -> bool:
        now = time.monotonic()
        interval = max((now - self._started_at) * share_of_age, shortest)
        return now - last >= min(interval, _LONGEST_SECONDS)

    def _progress(self) -> Progress:
        state, steps = self._state, self._length.steps
        eta_seconds = None
        if steps_taken := state.step - self._first_step:
            seconds_per_step = (time.monotonic() - self._started_at) / steps_taken
            eta_seconds = round((steps - state.step) * seconds_per_step, 1)
        return Progress(
            epoch=state.epochs_done + bool(state.current.batches),
            epochs=self._length.epochs,
            step=state.step,
            steps=steps,
            eta_seconds=eta_seconds,
            loss=self._loss if state.since_point.mean is None else state.since_point.mean,
            tokens_per_second=state.current.tokens_per_second,
        )
