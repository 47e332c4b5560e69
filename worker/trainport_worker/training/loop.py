"""The training loop. It is the same for every strategy, and every rank runs it."""

import math
import time
from dataclasses import dataclass

import torch

from trainport.resources import Epoch
from trainport.spec import ResolvedSpec
from trainport_worker.data.source import Task
from trainport_worker.runtime.errors import Diverged
from trainport_worker.runtime.group import RankGroup
from trainport_worker.runtime.seeds import epoch_order
from trainport_worker.tasks.objectives import Objective
from trainport_worker.training.check_in import CheckIn
from trainport_worker.training.parallel import ParallelModel
from trainport_worker.training.reporter import Reporter
from trainport_worker.training.saver import Saver
from trainport_worker.training.schedules import learning_rate
from trainport_worker.training.state import RunState
from trainport_worker.training.tally import Tally
from trainport_worker.training.updater import Updater


class Stopped(Exception):
    """The agent asked for it, or a rung is reached. All ranks raise it after the same step."""


@dataclass
class Loop:
    spec: ResolvedSpec
    task: Task
    objective: Objective
    model: ParallelModel
    updater: Updater
    group: RankGroup
    check_in: CheckIn
    state: RunState
    saver: Saver
    reporter: Reporter
    stop_after_epoch: int | None = None

    def __post_init__(self) -> None:
        self._steps_per_epoch = math.ceil(len(self.task.train.rows) / self.spec.batch_size)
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
            if self.group.is_leader:
                self.reporter.epoch_ended(record)
                if state.best_epoch == record.epoch:
                    self.saver.keep_as_best()

    def _train_epoch(self) -> None:
        spec, state, sums = self.spec, self.state, self.state.current
        source, rows = self.task.train.source, self.task.train.rows
        self._clock = time.monotonic()
        source.epoch = state.epochs_done + 1
        if spec.shuffle:
            rows = rows[epoch_order(len(rows), spec.seed, source.epoch)]
        self.model.train()
        for start in range(sums.batches * spec.batch_size, len(rows), spec.batch_size):
            end = start + spec.batch_size
            batch = rows[start:end]
            if source.reads_ahead:
                self.model.expect(source, rows[end : end + spec.batch_size])
            local_loss, weight = self.model.backward(
                source, batch, state.step, self.objective, self.updater.scaler.scale
            )
            self.updater.step(learning_rate(spec, state.step, self._steps_per_epoch))
            state.step += 1
            sums.batches += 1
            sums.weight += weight
            if self.check_in.count_step(local_loss) or sums.batches == self._steps_per_epoch:
                self._meet(training=True)

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        """The loss and metrics over all validation rows, the same on every rank."""
        if self.task.validation is None:
            return {}
        source, rows = self.task.validation.source, self.task.validation.rows
        self.model.eval()
        tally = Tally(self.objective, self.task.validation)
        # With no activations to keep, twice the rows take less memory than a training piece.
        size = 2 * self.model.micro_batch_size
        for first in range(0, len(rows), size * self.group.size):
            start = first + size * self.group.rank
            if start < len(rows):
                inputs, targets = source.load(rows[start : start + size], training=False)
                tally.add(start, self.model.predict(inputs), targets)
            if self.check_in.count_step():
                self._meet(training=False)
        return tally.scores(self.group)

    def _meet(self, *, training: bool) -> None:
        agreed = self.check_in.meet()
        now, sums = time.monotonic(), self.state.current
        if training:
            sums.loss += agreed.global_loss
            sums.train_seconds += now - self._clock
            self._clock = now
        if not math.isfinite(sums.loss):
            self._diverge(self._record({}, 0))
        if agreed.stop:
            raise Stopped
        if self.group.is_leader:
            self.reporter.progressed()
            is_due = now - self._saved_at >= self.spec.checkpoint_every_seconds
            if is_due and not self.saver.is_writing:
                self.saver.save_checkpoint(self.state)
                self._saved_at = time.monotonic()

    def _diverge(self, record: Epoch) -> None:
        if self.group.is_leader:
            self.reporter.epoch_ended(record)
        raise Diverged

    def _record(self, scores: dict[str, float], validation_seconds: float) -> Epoch:
        sums, validation = self.state.current, self.task.validation
        samples = min(sums.batches * self.spec.batch_size, len(self.task.train.rows))
        return Epoch(
            epoch=self.state.epochs_done + 1,
            loss=sums.loss / sums.weight,
            val_loss=scores.get("val_loss"),
            metrics={name: score for name, score in scores.items() if name != "val_loss"},
            samples=samples,
            val_samples=len(validation.rows) if validation and scores else 0,
            lr=learning_rate(self.spec, self.state.step - 1, self._steps_per_epoch),
            seconds=sums.train_seconds + validation_seconds,
            samples_per_second=samples / sums.train_seconds,
            exchange_share=self.model.exchange_share(sums.train_seconds / sums.batches),
        )
