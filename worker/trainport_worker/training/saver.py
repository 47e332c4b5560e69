"""A run's files: checkpoints, written while training goes on, and the final weights.

Rank 0 writes them, and only it need call here. Under a strategy that shards, every rank writes its
own part of a checkpoint, and all must make the same calls.
"""

import itertools
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainport.kinds import STRATEGIES
from trainport.reports import REPORT_FILE
from trainport.resources import Epoch
from trainport_worker.data.source import Data
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.errors import Diverged, is_disk_full
from trainport_worker.runtime.messages import CheckpointWritten, RankRequest, Restored
from trainport_worker.strategies.strategy import Strategy
from trainport_worker.tasks.task import Task
from trainport_worker.training.best_report import BestReport
from trainport_worker.training.checkpoint import Checkpoint
from trainport_worker.training.evaluation import Evaluation
from trainport_worker.training.state import RunState
from trainport_worker.training.tensor_files import (
    Deferred,
    Tensors,
    Writable,
    in_file_order,
    loaded,
    read_deferred,
    snapshot,
    write_tensors,
)
from trainport_worker.training.updater import Updater

MAX_COPIED_BYTES = 64 * 2**20
"""On a CPU, a rank that trains more than this makes no copy, which would double its memory."""


class Saver:
    def __init__(
        self,
        task: Task,
        data: Data,
        strategy: Strategy,
        updater: Updater,
        request: RankRequest,
        channel: Channel,
    ) -> None:
        self._task = task
        self._strategy = strategy
        self._group = strategy.group
        self._updater = updater
        self._request = request
        self._folder = request.scratch_dir
        self._channel = channel
        self.is_sharded = STRATEGIES[request.strategy].shards
        self.takes_part = self.is_sharded or self._group.is_leader
        size_bytes = sum(weights.nbytes for weights in strategy.trained.values())
        self._copies = strategy.device.type != "cpu" or size_bytes <= MAX_COPIED_BYTES
        self._best_weights: Writable = {}
        self._report = BestReport(task, data, request, channel) if self._group.is_leader else None
        self._numbers = itertools.count()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._part: Path | None = None

    @property
    def is_busy(self) -> bool:
        """The agent removes a part once it is stored. If the ranks went on without waiting for
        that, each machine might skip another checkpoint, and none would ever be whole."""
        is_unsent = self.is_sharded and self._part is not None and self._part.exists()
        return is_unsent or (self._writing is not None and not self._writing.done())

    def restore(self, parts: list[Path]) -> RunState:
        checkpoint = Checkpoint.read(parts, self._strategy.rows_of)
        self._strategy.load_weights(_all_loaded(checkpoint.weights))
        self._updater.restore(checkpoint.optimizer)
        self._updater.scaler.load_state_dict(checkpoint.scaler)
        self._task.load_state(_all_loaded(checkpoint.task))
        if checkpoint.state.best_epoch and self.takes_part:
            self._keep(checkpoint.best_weights or checkpoint.weights)
        if self._report:
            self._report.restore(checkpoint.report)
        self._channel.send(Restored())
        return checkpoint.state

    def keep_as_best(self, found: Evaluation, record: Epoch, step: int) -> None:
        self._keep(self._strategy.weights())
        if self._report:
            self._report.take(found, record, step)

    def save_checkpoint(self, state: RunState) -> None:
        """Training waits for a copy and not for the disk, or else in `release_weights`."""
        self._await_write()
        weights, optimizer = self._own(self._finite_weights()), self._own(self._updater.state())
        if self._copies:
            weights, optimizer = snapshot(weights), snapshot(optimizer)
        else:  # A forward pass changes these.
            weights |= snapshot({name: weights[name] for name in self._buffers() & weights.keys()})
        best = {} if state.best_step == state.step else self._best_weights
        checkpoint = Checkpoint(
            state=state.model_copy(deep=True),
            weights=weights,
            best_weights={name: best[name] for name in best.keys() & weights.keys()},
            optimizer=optimizer,
            task=self._task.state() if self._group.is_leader else {},
            scaler=self._updater.scaler.state_dict(),
            report=self._report.as_json() if self._report else "",
        )
        number = next(self._numbers)  # It also counts those left out, and so is every rank's.
        self._part = self._folder / f"checkpoint-{number}-{self._group.rank}"
        self._writing = self._writer.submit(self._write, checkpoint, number, self._part)
        if self._strategy.model.runs_users_code:  # It may change its weights in any pass.
            self.release_weights()

    def release_weights(self) -> None:
        """Returns once the weights and the optimizer's state may change."""
        if not self._copies and self._writing:
            with self._channel.busy():
                self._await_write()

    def save_artifacts(self, state: RunState, *, with_last: bool) -> list[Path]:
        self._await_write()
        last = self._finite_weights() if with_last else {}
        is_last_best = last and (not self._best_weights or state.best_step == state.step)
        paths = [self._folder / "model.safetensors"] * bool(last or self._best_weights)
        if paths:
            self._write_whole(paths[0], last if is_last_best else self._best_weights)
        if last:
            paths.append(self._folder / "last.safetensors")
            if not is_last_best:
                self._write_whole(paths[1], last)
            elif self._group.is_leader:
                paths[1].hardlink_to(paths[0])
        if self.is_sharded:  # No rank may end while another still reads from it.
            self._group.sum_(torch.zeros(1))
        if not (paths and self._group.is_leader):
            return []
        if self._report and (report := self._report.as_json()):
            paths.append(self._folder / REPORT_FILE)
            paths[-1].write_text(report, encoding="utf-8")
        return [*paths, *self._strategy.model.companions(paths[0]), self._write_metadata(state)]

    def _keep(self, weights: Writable) -> None:
        if self._copies:
            self._best_weights = snapshot(_all_loaded(weights))
            return
        path = self._folder / f"best-{self._group.rank}"
        with self._channel.busy():
            self._await_write()
            write_tensors(path, weights, {})
        self._best_weights = read_deferred(path)

    def _own(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """Those that go into this rank's part."""
        sharded = self._strategy.whole_rows
        return {
            name: tensor
            for name, tensor in tensors.items()
            if self._group.is_leader
            or (tensor.dim() and (name in sharded or name.rpartition("/")[0] in sharded))
        }

    def _write_whole(self, path: Path, parts: Writable) -> None:
        def gather(name: str) -> Tensor:
            return self._strategy.whole(name, loaded(parts[name]))

        tensors = dict(parts)
        for name, rows in self._strategy.whole_rows.items():
            if name in parts:
                shape = (rows, *parts[name].shape[1:])
                tensors[name] = Deferred(parts[name].dtype, shape, partial(gather, name))
        if self._group.is_leader:
            write_tensors(path, tensors, {"format": "pt"})
        else:
            for name in in_file_order(tensors):
                loaded(tensors[name])

    def _write_metadata(self, state: RunState) -> Path:
        facts = {
            "job_id": self._request.job_id,
            "spec": self._request.spec.model_dump(),
            "epoch": state.best_epoch or state.epochs_done + bool(state.current.batches),
            "step": state.best_step if state.best_epoch else state.step,
        }
        metadata = self._strategy.model.metadata.model_copy(update=facts)
        path = self._folder / "model.json"
        path.write_text(metadata.model_dump_json(indent=2), encoding="utf-8")
        return path

    def _buffers(self) -> set[str]:
        named = self._strategy.model.module.named_buffers(remove_duplicate=False)
        return {name for name, _ in named}

    def _finite_weights(self) -> Tensors:
        # A loss is taken before its step, so the weights can be ruined while it still looks fine.
        weights = self._strategy.weights()
        ruined = sum(not _is_finite(weights[name]) for name in weights.keys() - self._buffers())
        if self._group.sum_(torch.tensor(ruined)) if self.is_sharded else ruined:
            raise Diverged
        return weights

    def _await_write(self) -> None:
        if writing := self._writing:
            self._writing = None
            writing.result()

    def _write(self, checkpoint: Checkpoint, number: int, path: Path) -> None:
        try:
            checkpoint.write(path)
        except Exception as error:
            path.unlink(missing_ok=True)
            if not is_disk_full(error):
                raise
            self._channel.warn(
                "disk_full",
                f"A checkpoint was left out, and earlier ones stand. The worker's disk is full at "
                f"{self._folder.parent}. Free some space there before the job ends.",
            )
        else:
            state, group = checkpoint.state, self._group
            written = CheckpointWritten(
                path=path,
                epoch=state.epochs_done,
                step=state.step,
                repeat=number,
                part=group.rank,
                parts=group.size if self.is_sharded else 1,
            )
            self._channel.send(written)


def _all_loaded(tensors: Writable) -> Tensors:
    return {name: loaded(tensor) for name, tensor in tensors.items()}


def _is_finite(tensor: Tensor) -> bool:
    # A sum is ten times as quick, and it is finite only if every value is.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())
