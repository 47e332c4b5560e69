"""Reads the rows of a user's dataset, each under a seed of its own."""

import multiprocessing
import pickle
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from trainport_worker.runtime.seeds import derive_seed, seed_python

_Key = tuple[int, tuple[int, ...]]


class RowReader:
    """A row's random draws depend on the job's seed, the epoch and the row, and on nothing else."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset = dataset
        self._seed = seed

    def read(self, epoch: int, indices: Sequence[int]) -> list[Any]:
        rows = []
        for index in indices:
            seed = derive_seed(self._seed, "row", epoch, index)
            torch.default_generator.manual_seed(seed)
            seed_python(seed)
            rows.append(self.dataset[index])
        return rows

    def begin(self, epoch: int, indices: Sequence[int]) -> None:
        """These rows will soon be read."""


class LoaderProcesses(RowReader):
    """Reads ahead in forks. Threads would share the global generators that each row seeds."""

    def __init__(self, dataset: Any, seed: int, count: int) -> None:
        super().__init__(dataset, seed)
        self._count = count
        self._begun: dict[_Key, list[Future[bytes]]] = {}
        self._pool = ProcessPoolExecutor(
            count, multiprocessing.get_context("fork"), _become_loader, (RowReader(dataset, seed),)
        )

    def begin(self, epoch: int, indices: Sequence[int]) -> None:
        key = (epoch, tuple(indices))
        if key not in self._begun:
            shares = np.array_split(indices, min(self._count, len(indices)))
            with suppress(RuntimeError):  # A loader has died.
                self._begun[key] = [self._pool.submit(_load, epoch, s.tolist()) for s in shares]

    def read(self, epoch: int, indices: Sequence[int]) -> list[Any]:
        self.begin(epoch, indices)
        with suppress(Exception):
            shares = self._begun.pop((epoch, tuple(indices)))
            return [row for share in shares for row in pickle.loads(share.result())]
        # Here, the same error comes with the user's own traceback.
        return super().read(epoch, indices)


_reader_of_this_loader: list[RowReader] = []


def _become_loader(reader: RowReader) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    _reader_of_this_loader.append(reader)


def _load(epoch: int, indices: list[int]) -> bytes:
    # By value: multiprocessing would send tensors through /dev/shm, which may be small.
    return pickle.dumps(_reader_of_this_loader[0].read(epoch, indices))
