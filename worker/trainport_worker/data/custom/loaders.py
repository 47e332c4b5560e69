"""Processes that read and collate a user's micro-batches ahead of the loop.

They are forks, since threads would share the global generators that each row seeds. A micro-batch
comes back in a reused block of shared memory, so it is written once and never copied or pickled.
The blocks are memfds: /dev/shm, which torch's own DataLoader needs, is tiny in a container.
"""

import mmap
import multiprocessing
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainport_worker.data.custom.rows import Nest, Stack

Read = Callable[[int, list[int], Stack], tuple[Nest, Nest]]
"""From an epoch and some rows to their `x` and `y`."""

# Only the pages that are written take memory.
_BLOCK_BYTES = 2**33
_ALIGNMENT = 64


@dataclass(frozen=True)
class _Placed:
    """Where in a block a tensor lies."""

    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.start + torch.Size(self.shape).numel() * self.dtype.itemsize

    def within(self, memory: Tensor) -> Tensor:
        return memory[self.start : self.end].view(self.dtype).view(self.shape)


class _Block:
    def __init__(self) -> None:
        descriptor = os.memfd_create("micro-batch")
        os.ftruncate(descriptor, _BLOCK_BYTES)
        self.path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        self.memory = mmap.mmap(descriptor, _BLOCK_BYTES)


class Loaders:
    def __init__(self, read: Read, count: int) -> None:
        self._free: list[_Block] = []
        fork = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, fork, _become_loader, (read,))

    def begin(self, epoch: int, rows: list[int]) -> Callable[[], tuple[Nest, Nest]]:
        """Returns a function that waits for them. Either raises if a loader fails."""
        block = self._free.pop() if self._free else _Block()
        loading: Future[Any] = self._pool.submit(_load, epoch, rows, block.path)

        def finish() -> tuple[Nest, Nest]:
            placed = loading.result()
            # The tensors keep this array alive, so the block is free once the last of them is gone.
            array = np.frombuffer(block.memory, np.uint8)
            weakref.finalize(array, self._free.append, block)
            memory = torch.from_numpy(array)
            inputs, targets = tree_map_only(_Placed, lambda place: place.within(memory), placed)
            return inputs, targets

        return finish


# The state of a loader process.
_read: list[Read] = []
_mapped: dict[Path, Tensor] = {}


def _become_loader(read: Read) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    _read.append(read)


def _load(epoch: int, rows: list[int], path: Path) -> Any:
    if path not in _mapped:
        with path.open("r+b") as file:
            _mapped[path] = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    memory, places = _mapped[path], list[_Placed]()

    def reserve(shape: tuple[int, ...], dtype: torch.dtype) -> _Placed:
        start = -(-places[-1].end // _ALIGNMENT) * _ALIGNMENT if places else 0
        places.append(_Placed(start, shape, dtype))
        return places[-1]

    def stack(tensors: list[Tensor]) -> Tensor:
        if any(tensor.dtype != tensors[0].dtype for tensor in tensors):
            return torch.stack(tensors)
        place = reserve((len(tensors), *tensors[0].shape), tensors[0].dtype)
        return torch.stack(tensors, out=place.within(memory))

    def place(tensor: Tensor) -> _Placed:
        if 0 <= (start := tensor.data_ptr() - memory.data_ptr()) < _BLOCK_BYTES:
            return _Placed(start, tuple(tensor.shape), tensor.dtype)
        copy = reserve(tuple(tensor.shape), tensor.dtype)
        copy.within(memory).copy_(tensor)
        return copy

    return tree_map_only(Tensor, place, _read[0](epoch, rows, stack))
