"""Reads the rows of a user's dataset, each under a seed of its own."""

import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from trainport_worker.data.custom.loaders import Loaders
from trainport_worker.data.custom.rows import (
    Nest,
    Stack,
    as_pair,
    collate,
    describe,
    each,
    tensors_of,
)
from trainport_worker.data.dataset import Batch, Dataset, ReadAhead
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.seeds import derive_seed, seed_python

_SAMPLE_ROWS = 4
_ROWS_AT_ONCE = 256
_VALIDATION_EPOCH = 0
_MAX_LOADERS = 8
_MICRO_BATCHES_PER_LOADER = 2
# A loader costs about this much for each micro-batch, and on a CPU it shares the model's cores.
_SECONDS_WORTH_A_LOADER = {"cuda": 0.0005, "cpu": 0.005}

Pending = Callable[[], tuple[Nest, Nest]]


class CustomDataset(Dataset):
    """A row's random draws depend on the job's seed, the epoch and the row, and on nothing else."""

    def __init__(self, rows: Any, context: Context) -> None:
        self.rows = rows
        self._context = context
        self._loader_count = min(context.request.threads, _MAX_LOADERS)
        self._ahead: dict[bool, ReadAhead[Pending | None]] = {}

    @cached_property
    def sample(self) -> tuple[Nest, Nest]:
        return self._read(_VALIDATION_EPOCH, list(range(min(len(self.rows), _SAMPLE_ROWS))))

    @cached_property
    def targets(self) -> Tensor:
        """This reads every row, so it is asked for only where there is no other way."""
        everything = torch.arange(len(self.rows)).split(_ROWS_AT_ONCE)
        self.prefetch(iter(everything), training=False)
        found = [tensors_of(self._take(rows, training=False)[1])[0].clone() for rows in everything]
        return torch.cat([targets.flatten() for targets in found]).long()

    def targets_of(self, indices: Tensor) -> Tensor:
        """This reads those rows, few enough at a time for large ones."""
        parts = (self._take(rows, training=False)[1] for rows in indices.split(_SAMPLE_ROWS))
        return torch.cat([tensors_of(part)[0].clone() for part in parts])

    def prefetch(self, upcoming: Iterator[Tensor], *, training: bool) -> None:
        if self._loaders:
            begin = partial(self._begin, self._loaders, self._epoch_for(training))
            self._ahead[training] = ReadAhead(begin, _MICRO_BATCHES_PER_LOADER * self._loader_count)
            self._ahead[training].plan(upcoming)

    def load(self, indices: Tensor, *, training: bool) -> Batch:
        inputs, targets = self._take(indices, training=training)
        if self._context.spec.model.name != "custom":
            inputs = each(Tensor.float, inputs)
        if isinstance(inputs, dict):
            inputs = tuple(inputs[name] for name in self._input_names)
        upload = self._context.hardware.upload
        return Batch(tensors_of(each(upload, inputs)), each(upload, targets))

    @cached_property
    def _input_names(self) -> list[str]:
        return [tensor.name for tensor in describe(self.sample[0]).tensors]

    def _take(self, indices: Tensor, *, training: bool) -> tuple[Nest, Nest]:
        if (ahead := self._ahead.get(training)) and (pending := ahead.take(indices)):
            # Read again here, a row that failed in a loader gives the user's own traceback.
            try:
                return pending()
            except Exception:
                self._stop_loaders()
        return self._read(self._epoch_for(training), indices.tolist())

    def _read(
        self, epoch: int, indices: list[int], stack: Stack = torch.stack
    ) -> tuple[Nest, Nest]:
        """The micro-batch's own generator goes on as if no row had drawn from it."""
        state, rows = torch.default_generator.get_state(), []
        for index in indices:
            seed = derive_seed(self._context.spec.seed, "row", epoch, index)
            torch.default_generator.manual_seed(seed)
            seed_python(seed)
            rows.append(self.rows[index])
        if collate_fn := getattr(self.rows, "collate_fn", None):
            inputs, targets = as_pair(collate_fn(rows))
        else:
            xs, ys = zip(*map(as_pair, rows), strict=True)
            inputs, targets = collate(xs, "x", stack), collate(ys, "y", stack)
        torch.default_generator.set_state(state)
        return inputs, targets

    def _epoch_for(self, training: bool) -> int:
        return self.epoch if training else _VALIDATION_EPOCH

    def _stop_loaders(self) -> None:
        print(
            "A loader process failed, so the dataset is read in the training process from now on."
        )
        self._loaders = None
        self._ahead.clear()

    def _begin(self, loaders: Loaders, epoch: int, indices: list[int]) -> Pending | None:
        try:
            return loaders.begin(epoch, indices) if self._loaders else None
        except (RuntimeError, OSError):  # A loader has died, or there is no memory to share.
            self._stop_loaders()
            return None

    @cached_property
    def _loaders(self) -> Loaders | None:
        """They change no result, so a clock may decide on them."""
        spec, rows = self._context.spec, min(len(self.rows), _SAMPLE_ROWS)
        began = time.perf_counter()
        self._read(_VALIDATION_EPOCH, list(range(rows)))
        seconds = (time.perf_counter() - began) / rows * (spec.micro_batch_size or spec.batch_size)
        if seconds < _SECONDS_WORTH_A_LOADER[self._context.hardware.device.type]:
            return None
        print(f"The dataset is read ahead by {self._loader_count} loader processes.")
        return Loaders(self._read, self._loader_count)
