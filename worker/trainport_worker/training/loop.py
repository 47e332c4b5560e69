"""The training loop. It is the same for every task, model and strategy, and every rank runs it."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from trainport.resources import Epoch
from trainport.spec import ResolvedSpec
from trainport_worker.data.source import Data
from trainport_worker.runtime.errors import Diverged
from trainport_worker.runtime.seeds import epoch_order
from trainport_worker.strategies.strategy import Strategy
from trainport_worker.tasks.task import Task
from trainport_worker.training.check_in import CheckIn
from trainport_worker.training.gradients import Gradients, LocalSums
from trainport_worker.training.reporter import Reporter
from trainport_worker.training.saver import Saver
from trainport_worker.training.schedules import learning_rate
from trainport_worker.training.state import RunState
from trainport_worker.training.updater import Updater
from trainport_worker.training.validation import validate


class Stopped(Exception):
    """The agent asked for it, or a rung is reached. All ranks raise it after the same step."""


@dataclass
class Loop:
    spec: ResolvedSpec
    data: Data
    task: Task
    strategy: Strategy
    updater: Updater
    check_in: CheckIn
    state: RunState
    saver: Saver
    reporter: Reporter
    steps_per_epoch: int
    stop_after_epoch: int | None = None

    def __post_init__(self) -> None:
        self._gradients = Gradients(self.spec, self.task, self.strategy)
        self._is_leader = self.strategy.group.is_leader
        self._saved_at = self._clock = time.monotonic()

    def run(self) -> None:
        state, stopping = self.state, self.spec.early_stopping
        while state.epochs_done < state.epochs and not state.is_out_of_patience(stopping):
            if self.stop_after_epoch and state.epochs_done >= self.stop_after_epoch:
                raise Stopped
            self._train_epoch()
            validation_began = time.monotonic()
            scores = self._validate()
            record = self._record(scores, time.monotonic() - validation_began)
            if scores and record.val_loss is None:
                self._diverge(record)
            state.close_epoch(record, stopping)
            if self._is_leader:
                self.reporter.epoch_ended(record)
                if state.best_epoch == record.epoch:
                    self.saver.keep_as_best()

    def _train_epoch(self) -> None:
        spec, state, sums = self.spec, self.state, self.state.current
        dataset, indices = self.data.train.dataset, self.data.train.indices
        self._clock = time.monotonic()
        dataset.epoch = state.epochs_done + 1
        if spec.shuffle:
            indices = indices[epoch_order(len(indices), spec.seed, dataset.epoch)]
        starts = range(sums.batches * spec.batch_size, len(indices), spec.batch_size)

        def batches() -> Iterator[Tensor]:
            return (indices[start : start + spec.batch_size] for start in starts)

        dataset.prefetch(self._gradients.upcoming(batches()), training=True)
        self._gradients.train()
        for batch in batches():
            local = self._gradients.compute(dataset, batch, state.step, self.updater.scaler.scale)
            self.updater.step(learning_rate(spec, state.step, self.steps_per_epoch))
            state.step += 1
            sums.batches += 1
            if self.check_in.count_step(local) or sums.batches == self.steps_per_epoch:
                self._meet(training=True)

    def _validate(self) -> dict[str, float]:
        def check_in_if_due() -> None:
            if self.check_in.count_step(LocalSums()):
                self._meet(training=False)

        if not self.data.validation:
            return {}
        # With no activations to keep, twice the rows take less memory than in training.
        rows = 2 * self._gradients.micro_batch_size
        return validate(self.data.validation, self.task, self.strategy, rows, check_in_if_due)

    def _meet(self, *, training: bool) -> None:
        agreed = self.check_in.meet()
        now, sums = time.monotonic(), self.state.current
        if training:
            sums.loss += agreed.global_loss
            sums.weight += agreed.global_weight
            sums.train_seconds += now - self._clock
            self._clock = now
        if not math.isfinite(sums.loss):
            self._diverge(self._record({}, 0))
        if agreed.stop:
            raise Stopped
        if self._is_leader:
            self.reporter.progressed()
            is_due = now - self._saved_at >= self.spec.checkpoint_every_seconds
            if is_due and not self.saver.is_writing:
                self.saver.save_checkpoint(self.state)
                self._saved_at = time.monotonic()

    def _diverge(self, record: Epoch) -> None:
        if self._is_leader:
            self.reporter.epoch_ended(record)
        raise Diverged

    def _record(self, scores: dict[str, float], validation_seconds: float) -> Epoch:
        sums = self.state.current
        samples = min(sums.batches * self.spec.batch_size, len(self.data.train))
        return Epoch(
            epoch=self.state.epochs_done + 1,
            loss=sums.loss / (sums.weight or 1),
            val_loss=scores.get("val_loss"),
            metrics={name: score for name, score in scores.items() if name != "val_loss"},
            samples=samples,
            val_samples=len(self.data.validation) if scores else 0,
            lr=learning_rate(self.spec, self.state.step - 1, self.steps_per_epoch),
            seconds=sums.train_seconds + validation_seconds,
            samples_per_second=samples / sums.train_seconds,
            exchange_share=self.strategy.exchange_share(sums.train_seconds / sums.batches),
        )
