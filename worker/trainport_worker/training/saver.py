"""Rank 0's files: checkpoints, written while training goes on, and the final weights."""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.errors import Diverged, is_disk_full
from trainport_worker.runtime.messages import CheckpointWritten, RankRequest
from trainport_worker.strategies.strategy import Strategy
from trainport_worker.tasks.task import Task
from trainport_worker.training.checkpoint import Checkpoint, Tensors, snapshot
from trainport_worker.training.state import RunState
from trainport_worker.training.updater import Updater


class Saver:
    def __init__(
        self,
        task: Task,
        strategy: Strategy,
        updater: Updater,
        request: RankRequest,
        channel: Channel,
    ) -> None:
        self._task = task
        self._strategy = strategy
        self._updater = updater
        self._request = request
        self._folder = request.scratch_dir
        self._channel = channel
        self._best_weights: Tensors = {}
        self._numbers = itertools.count()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def restore(self, path: Path) -> RunState:
        checkpoint = Checkpoint.read(path)
        self._strategy.load_weights(checkpoint.weights)
        self._updater.restore(checkpoint.optimizer)
        self._updater.scaler.load_state_dict(checkpoint.scaler)
        self._task.load_state(checkpoint.task)
        if checkpoint.state.best_epoch:
            self._best_weights = checkpoint.best_weights or checkpoint.weights
        return checkpoint.state

    def keep_as_best(self) -> None:
        self._best_weights = snapshot(self._strategy.weights())

    def save_checkpoint(self, state: RunState) -> None:
        """Training waits only for the copy, not for the disk."""
        self._await_write()
        at_best = state.best_step == state.step
        checkpoint = Checkpoint(
            state=state.model_copy(deep=True),
            weights=self._finite_weights(),
            best_weights={} if at_best else self._best_weights,
            optimizer=snapshot(self._updater.state()),
            task=self._task.state(),
            scaler=self._updater.scaler.state_dict(),
        )
        self._writing = self._writer.submit(self._write, checkpoint)

    def save_artifacts(self, state: RunState, *, with_last: bool) -> list[Path]:
        self._await_write()
        last = self._finite_weights() if with_last else {}
        files = {"model.safetensors": self._best_weights or last, "last.safetensors": last}
        paths = []
        for name, weights in files.items():
            if weights:
                paths.append(self._folder / name)
                save_file(weights, paths[-1], {"format": "pt"})
        if paths:
            paths += self._strategy.model.companions(paths[0])
            facts = {
                "job_id": self._request.job_id,
                "spec": self._request.spec.model_dump(),
                "epoch": state.best_epoch or state.epochs_done + bool(state.current.batches),
                "step": state.best_step if state.best_epoch else state.step,
            }
            metadata = self._strategy.model.metadata.model_copy(update=facts)
            paths.append(self._folder / "model.json")
            paths[-1].write_text(metadata.model_dump_json(indent=2), encoding="utf-8")
        return paths

    def _finite_weights(self) -> Tensors:
        # A loss is taken before its step, so the weights can be ruined while it still looks fine.
        weights = snapshot(self._strategy.weights())
        buffers = dict(self._strategy.model.module.named_buffers(remove_duplicate=False))
        if not all(_is_finite(weights[name]) for name in weights.keys() - buffers.keys()):
            raise Diverged
        return weights

    def _await_write(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, checkpoint: Checkpoint) -> None:
        path = self._folder / f"checkpoint-{next(self._numbers)}.safetensors"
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
            state = checkpoint.state
            self._channel.send(
                CheckpointWritten(path=path, epoch=state.epochs_done, step=state.step)
            )


def _is_finite(tensor: Tensor) -> bool:
    # A sum is ten times as quick, and it is finite only if every value is.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())
