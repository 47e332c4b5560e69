"""The training loop. It is the same for every task, model and strategy, and every rank runs it."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from trainport.resources import Epoch
from trainport.spec import ResolvedSpec
from trainport_worker.data.dataset import Subset
from trainport_worker.data.source import Data
from trainport_worker.runtime.errors import Diverged
from trainport_worker.runtime.seeds import epoch_order
from trainport_worker.strategies.strategy import Strategy
from trainport_worker.tasks.task import Task
from trainport_worker.training.check_in import CheckIn
from trainport_worker.training.evaluation import Evaluation, evaluate
from trainport_worker.training.features import keep_features
from trainport_worker.training.gradients import Gradients, LocalSums
from trainport_worker.training.reporter import Reporter
from trainport_worker.training.saver import Saver
from trainport_worker.training.schedules import Length, learning_rate
from trainport_worker.training.state import RunState
from trainport_worker.training.updater import Updater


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
    length: Length
    stop_after_epoch: int | None = None

    def __post_init__(self) -> None:
        self._gradients = Gradients(self.spec, self.task, self.strategy)
        self._is_leader = self.strategy.group.is_leader
        self._saved_at = self._clock = time.monotonic()

    def run(self) -> None:
        state = self.state
        # A run of one pass has nothing to gain, but a longer one may resume it.
        if self.length.epochs > 1 or self.spec.deterministic:
            keep_features(self.data, self.task, self.strategy, self._evaluate)
        self.task.prepare(lambda subset: self._evaluate(subset).summaries)
        while state.current.batches or not self._is_over():
            if self.stop_after_epoch and state.epochs_done >= self.stop_after_epoch:
                raise Stopped
            record = self._run_epoch()
            if self._is_leader:
                self.reporter.epoch_ended(record)
            if state.current.batches < self.length.steps_per_epoch:
                break  # The epoch stays open, for a resume with more steps to go on in it.
            state.close_epoch()
        self.task.conclude()

    def _run_epoch(self) -> Epoch:
        state, batches = self.state, self._remaining_batches()
        while True:
            self._train(batches, self._steps_until_validation())
            record = self._validate()
            if self._is_over() or state.current.batches == self.length.steps_per_epoch:
                return record

    def _is_over(self) -> bool:
        state = self.state
        return state.step >= self.length.steps or state.is_out_of_patience(self.spec.early_stopping)

    def _steps_until_validation(self) -> int:
        state, every = self.state, self.spec.validate_every_steps
        if self._is_over():
            return 0
        steps = min(
            self.length.steps - state.step, self.length.steps_per_epoch - state.current.batches
        )
        # From the last one, since a checkpoint may lie between a step and its validation.
        due = (state.validated_step // every + 1) * every if every else math.inf
        return int(min(steps, due - state.step))

    def _remaining_batches(self) -> Iterator[Tensor]:
        spec, state = self.spec, self.state
        dataset, indices = self.data.train.dataset, self.data.train.indices
        dataset.epoch = state.epochs_done + 1
        if spec.shuffle:
            indices = indices[epoch_order(len(indices), spec.seed, dataset.epoch)]
        starts = range(state.current.batches * spec.batch_size, len(indices), spec.batch_size)

        def batches() -> Iterator[Tensor]:
            return (indices[start : start + spec.batch_size] for start in starts)

        dataset.prefetch(self._gradients.upcoming(batches()), training=True)
        return batches()

    def _train(self, batches: Iterator[Tensor], steps: int) -> None:
        state, dataset, every = self.state, self.data.train.dataset, self.spec.log_every_steps
        last, shards = state.step + steps, self.saver.is_sharded
        self._clock = time.monotonic()
        self._gradients.train()
        for batch in islice(batches, steps):
            local = self._gradients.compute(dataset, batch, state.step, self.updater.scaler.scale)
            rate = learning_rate(self.spec, state.step, self.length)
            state.count_step(dataset.count_tokens(batch))
            is_due = self.check_in.count_step(local) or state.step == last
            meets = is_due or bool(every and state.step % every == 0)
            is_point = meets and self._is_leader and self.reporter.wants_point(state.step == last)
            self.saver.release_weights()
            # Only rank 0 knows of a point, and the norm of sharded gradients needs all ranks.
            norm = self.updater.step(rate, measure=meets if shards else is_point)
            state.grad_norm = norm if is_point else None
            if meets:
                # A point at a validation waits for its scores.
                self._meet(training=True, is_point=is_point and state.step < last)

    def _validate(self) -> Epoch:
        """The epoch's record as far as it has come."""
        state, began, scores = self.state, time.monotonic(), {}
        if self.data.validation:
            found = self._evaluate(self.data.validation)
            scores = {"val_loss": found.loss} | self.task.metrics(found.summaries)
        state.current.validation_seconds += time.monotonic() - began
        record = self._record(scores)
        if scores and record.val_loss is None:
            self._diverge(record)
        if state.validated_step < state.step:
            state.take_validation(record, self.spec)
            if self.saver.takes_part and state.best_step == state.step:
                self.saver.keep_as_best(found, record, state.step)
            if self._is_leader and (state.grad_norm is not None or self._is_over()):
                self.reporter.point(record)
        return record

    def _evaluate(self, subset: Subset, task: Task | None = None) -> Evaluation:
        def check_in_if_due() -> None:
            if self.check_in.count_step(LocalSums()):
                self._meet(training=False)

        # With no activations to keep, twice the rows take less memory than in training.
        rows = 2 * self._gradients.micro_batch_size
        return evaluate(subset, task or self.task, self.strategy, rows, check_in_if_due)

    def _meet(self, *, training: bool, is_point: bool = False) -> None:
        """Every rank must enter. It waits for the device."""
        is_due = time.monotonic() - self._saved_at >= self.spec.checkpoint_every_seconds
        can_save = (is_due or not self._is_leader) and not self.saver.is_busy
        agreed, state = self.check_in.meet(can_save=can_save), self.state
        now = time.monotonic()
        if training:
            state.add_losses(agreed.global_loss, agreed.global_weight, now - self._clock)
            self._clock = now
        if not math.isfinite(state.current.loss):
            self._diverge(self._record({}))
        if is_point:
            self.reporter.point(self._record({}))
        if agreed.stop:
            raise Stopped
        if self._is_leader:
            self.reporter.progressed()
        if agreed.save and self.saver.takes_part:
            self.saver.save_checkpoint(state)
            self._saved_at = time.monotonic()

    def _diverge(self, record: Epoch) -> None:
        if self._is_leader:
            self.reporter.epoch_ended(record)
        raise Diverged

    def _record(self, scores: dict[str, float]) -> Epoch:
        sums = self.state.current
        samples = min(sums.batches * self.spec.batch_size, len(self.data.train))
        return Epoch(
            epoch=self.state.epochs_done + 1,
            loss=sums.loss / (sums.weight or 1),
            val_loss=scores.get("val_loss"),
            metrics={name: score for name, score in scores.items() if name != "val_loss"},
            samples=samples,
            val_samples=len(self.data.validation) if scores else 0,
            lr=learning_rate(self.spec, self.state.step - 1, self.length),
            seconds=sums.train_seconds + sums.validation_seconds,
            samples_per_second=samples / sums.train_seconds,
            exchange_share=self.strategy.exchange_share(sums.train_seconds / sums.batches),
            tokens=sums.tokens or None,
            scored_tokens=sums.scored_tokens or None,
            tokens_per_second=sums.tokens_per_second,
        )
