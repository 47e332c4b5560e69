"""Lays a micro-batch's sequences out as one row, with no padding and each shared beginning once.

The sequences form a tree: a system prompt is one branch for all rows, and so is the prompt of a
preference pair. The row holds the tree's tokens, and each sequence is a path through them.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainport_worker.data.chats.tokens import Sequence


class Packed(NamedTuple):
    ids: Tensor
    positions: Tensor
    predictors: Tensor
    """For each scored token, in the order of the sequences, the place in the row before it."""
    labels: Tensor
    """The scored tokens."""
    places: Tensor
    """For each place in the row, a cell of `paths` that names it, with those laid end to end."""
    paths: list[Tensor]
    """Each sequence's places in the row, padded on the right, in groups of similar length."""

    def arguments(self) -> tuple[Tensor, ...]:
        return self.ids, self.positions, self.predictors, self.labels, self.places, *self.paths


def pack(sequences: list[Sequence]) -> Packed:
    # A last token is only predicted, and never read.
    read = [sequence.ids[:-1] for sequence in sequences]
    paths = [np.empty(0, np.int64)] * len(read)
    ids, positions, size, previous = [], [], 0, None
    # Once they are sorted, no sequence shares more with any earlier one than with the one before.
    for number in sorted(range(len(read)), key=lambda number: read[number].tobytes()):
        tokens = read[number]
        shared = 0 if previous is None else _common_length(tokens, read[previous])
        inherited = paths[number if previous is None else previous][:shared]
        paths[number] = np.concatenate([inherited, size + np.arange(len(tokens) - shared)])
        ids.append(tokens[shared:])
        positions.append(np.arange(shared, len(tokens)))
        size, previous = size + len(tokens) - shared, number
    predictors = [path[each.scored[1:]] for path, each in zip(paths, sequences, strict=True)]
    labels = [sequence.ids[sequence.scored] for sequence in sequences]
    places, groups = _grouped(paths, size)
    flat = (
        torch.from_numpy(np.concatenate(each)).long()
        for each in (ids, positions, predictors, labels)
    )
    row_ids, row_positions, row_predictors, row_labels = flat
    return Packed(row_ids, row_positions, row_predictors, row_labels, places, groups)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _grouped(paths: list[np.ndarray], size: int) -> tuple[Tensor, list[Tensor]]:
    """No path is padded to twice its length, so one long row does not slow the short ones."""
    groups: list[list[np.ndarray]] = []
    for path in sorted(paths, key=len, reverse=True):
        if not groups or 2 * len(path) <= len(groups[-1][0]):
            groups.append([])
        groups[-1].append(path)
    places, matrices, cells = np.empty(size, np.int64), [], 0
    for group in groups:
        matrix = np.zeros((len(group), len(group[0])), np.int64)
        for line, path in zip(matrix, group, strict=True):
            line[: len(path)] = path
            places[path] = cells + np.arange(len(path))
            cells += len(line)
        matrices.append(torch.from_numpy(matrix))
    return torch.from_numpy(places), matrices
