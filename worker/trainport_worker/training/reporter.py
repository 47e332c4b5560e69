"""What rank 0 tells the job's readers."""

import time

from trainport.protocol import EpochEnded, Progressed, Started
from trainport.resources import Check, Epoch, Progress
from trainport.spec import ResolvedSpec
from trainport_worker.runtime.channel import Channel
from trainport_worker.training.advice import Advisor
from trainport_worker.training.state import RunState

# Progress starts out lively and slows with the run's age, so that a week's log stays small.
_PROGRESS_SECONDS = (0.5, 10.0)
_PROGRESS_SHARE_OF_AGE = 1 / 60


class Reporter:
    def __init__(
        self,
        channel: Channel,
        spec: ResolvedSpec,
        state: RunState,
        steps_per_epoch: int,
        ranks: int,
    ) -> None:
        self._channel = channel
        self._state = state
        self._advisor = Advisor(spec, ranks, channel.warn)
        self._steps = state.epochs * steps_per_epoch
        self._first_step = state.step
        self._started_at = self._reported_at = time.monotonic()

    def started(self, check: Check | None, hub_commit: str | None) -> None:
        done = self._state.epochs_done
        self._channel.send(
            Started(epochs_done=done, progress=self._progress(), check=check, hub_commit=hub_commit)
        )
        self._advisor.consider_length(self._steps)

    def progressed(self, *, force: bool = False) -> None:
        now = time.monotonic()
        shortest, longest = _PROGRESS_SECONDS
        interval = min(max((now - self._started_at) * _PROGRESS_SHARE_OF_AGE, shortest), longest)
        if force or now - self._reported_at >= interval:
            self._reported_at = now
            self._channel.send(Progressed(progress=self._progress()))

    def epoch_ended(self, record: Epoch) -> None:
        self._reported_at = time.monotonic()
        self._channel.send(EpochEnded(epoch=record, progress=self._progress()))
        self._advisor.consider(record)

    def _progress(self) -> Progress:
        state = self._state
        eta_seconds = None
        if steps_taken := state.step - self._first_step:
            seconds_per_step = (time.monotonic() - self._started_at) / steps_taken
            eta_seconds = round((self._steps - state.step) * seconds_per_step, 1)
        return Progress(
            epoch=state.epochs_done + bool(state.current.batches),
            epochs=state.epochs,
            step=state.step,
            steps=self._steps,
            eta_seconds=eta_seconds,
        )
