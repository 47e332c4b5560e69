"""Tokenised rows, as packed micro-batches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainport_worker.data.chats.packing import pack
from trainport_worker.data.chats.tokens import TokenRows
from trainport_worker.data.dataset import Batch, Dataset, TokenCounts
from trainport_worker.runtime.hardware import Hardware


class TokenTargets(NamedTuple):
    labels: Tensor
    owners: Tensor
    """For each scored token, twice its row's place in the micro-batch, plus its side."""
    rows: int

    def sums(self, values: Tensor) -> Tensor:
        """One value for each scored token, added up in the shape (rows, sides)."""
        return values.new_zeros(2 * self.rows).index_add(0, self.owners, values).view(-1, 2)


class TokenDataset(Dataset):
    def __init__(self, rows: TokenRows, hardware: Hardware) -> None:
        self.rows = rows
        self._hardware = hardware

    @property
    def targets(self) -> Tensor:
        """How many tokens of each row are scored."""
        return torch.from_numpy(self.rows.scored_counts)

    def load(self, indices: Tensor, *, training: bool) -> Batch:
        placed = [
            (2 * place + sequence.side, sequence)
            for place, row in enumerate(indices.tolist())
            for sequence in self.rows.sequences(row)
        ]
        packed, upload = pack([sequence for _, sequence in placed]), self._hardware.upload
        owners = np.concatenate([np.full(each.scored.sum(), owner) for owner, each in placed])
        targets = TokenTargets(
            upload(packed.labels), upload(torch.from_numpy(owners)), len(indices)
        )
        return Batch(tuple(map(upload, packed.arguments())), targets)

    def prefetch(self, upcoming: Iterator[Tensor], *, training: bool) -> None:
        """Packing takes no time worth hiding."""

    def count_tokens(self, indices: Tensor) -> TokenCounts:
        rows = indices.numpy()
        counts = self.rows.token_counts[rows].sum(), self.rows.scored_counts[rows].sum()
        return TokenCounts(*map(int, counts))

    def sizes(self, micro_batches: Tensor) -> Tensor:
        return torch.from_numpy(self.rows.token_counts[micro_batches.numpy()].sum(1))
