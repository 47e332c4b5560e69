"""Users as rows: what the model is shown of each one's items, and which it is to find."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainport_worker.data.dataset import Batch, Dataset
from trainport_worker.data.interactions.log import Log
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.seeds import derive_seed, generator

# Of one user's hidden items, so many are scored in a step.
_MAX_WANTED = 128


class Wanted(NamedTuple):
    weights: Tensor
    """Of each wanted item in the loss, and 0 for padding."""
    counts: Tensor
    """How many each user wants, with the items that the model does not know."""


class Histories(Dataset):
    """To train on: each step hides a new part of a user's liked items behind the rest.

    Its draws follow from the seed, the step and the pair, and so not from how a batch is cut.
    """

    def __init__(self, log: Log, whole: Log, items: int, context: Context) -> None:
        self.log = log
        self.whole = whole
        """With the pairs that were held out of it. The trained model answers from this."""
        self.likers = log.likers_of_each_item(items)
        self._seed, self._upload = context.spec.seed, context.hardware.upload
        self._hidden_share = context.spec.model.dropout or 0
        self._weights = _row_weights(log)
        self._chances = _chances_as_rival(self.likers, context.spec.loss.negatives or items)

    @property
    def targets(self) -> Tensor:
        """What each user weighs in the loss."""
        return self._weights

    def load(self, indices: Tensor, *, training: bool) -> Batch:
        history, strengths = self.log.rows(indices)
        liked = (strengths > 0).sum(1, keepdim=True)
        counts = (liked * self._hidden_share).round().long().minimum(liked - 1).clamp(min=1)
        draws = _draws(indices[:, None] << 32 | history, derive_seed(self._seed, "hide", self.step))
        order = draws.masked_fill(strengths == 0, 2**63 - 1).argsort(dim=1, stable=True)
        history, strengths = history.gather(1, order), strengths.gather(1, order)
        is_hidden = torch.arange(history.shape[1]) < counts
        width = min(_MAX_WANTED, int(counts.max()))
        wanted, weights = (history * is_hidden)[:, :width], (strengths * is_hidden)[:, :width]
        inputs = history, strengths * ~is_hidden, wanted
        rivals = (self._upload(each).expand(len(indices), -1) for each in self._rivals())
        targets = Wanted(_summing_to(self._weights[indices], weights), counts.flatten())
        return Batch((*map(self._upload, inputs), *rivals), Wanted(*map(self._upload, targets)))

    def prefetch(self, upcoming: Iterator[Tensor], *, training: bool) -> None:
        """All is in memory."""

    def sizes(self, micro_batches: Tensor) -> Tensor:
        return self.log.starts.diff()[micro_batches].amax(1)

    def _rivals(self) -> tuple[Tensor, ...]:
        """The step's sample of items, and what makes each stand for those that were not drawn."""
        if self._chances is None:
            return ()
        draws = torch.rand(len(self._chances), generator=generator(self._seed, "rivals", self.step))
        rivals = (draws < self._chances).nonzero().flatten()
        return rivals, -self._chances[rivals].log()


class HeldOut(Dataset):
    """To validate on: all of a user's training items are shown, and the held-out ones wanted."""

    def __init__(self, shown: Log, wanted: Log, counts: Tensor, context: Context) -> None:
        self._shown = shown
        self._wanted = wanted
        self._counts = counts
        self._weights = _row_weights(wanted)
        self._upload = context.hardware.upload

    @property
    def targets(self) -> Tensor:
        """What each user weighs in the loss."""
        return self._weights

    def load(self, indices: Tensor, *, training: bool) -> Batch:
        wanted, strengths = self._wanted.rows(indices)
        inputs = (*self._shown.rows(indices), wanted)
        targets = Wanted(_summing_to(self._weights[indices], strengths), self._counts[indices])
        return Batch(tuple(map(self._upload, inputs)), Wanted(*map(self._upload, targets)))

    def prefetch(self, upcoming: Iterator[Tensor], *, training: bool) -> None:
        """All is in memory."""

    def sizes(self, micro_batches: Tensor) -> Tensor:
        return self._shown.starts.diff()[micro_batches].amax(1)


def _row_weights(log: Log) -> Tensor:
    """A long history teaches more than a short one, but the metrics count every user once."""
    # Rounded, so that their sums are exact, wherever a check-in or a resume cuts an epoch.
    return log.liked_by_each_user().double().sqrt().float().double()


def _summing_to(totals: Tensor, weights: Tensor) -> Tensor:
    return (weights * (totals / weights.double().sum(1).clamp(min=1e-30))[:, None]).float()


def _chances_as_rival(likers: Tensor, negatives: int) -> Tensor | None:
    """None if all items can be rivals. Popular ones weigh most in a softmax, so they come often."""
    if len(likers) - 1 <= negatives:
        return None
    shares = (likers + 1).double().sqrt().numpy()
    shares[0] = 0
    # Through NumPy, whose sums do not depend on the number of threads.
    chances = torch.from_numpy(shares * (negatives / shares.sum())).clamp(max=1).float()
    chances[1 + likers[1:].argmax()] = 1  # So no sample is empty.
    return chances


def _draws(keys: Tensor, seed: int) -> Tensor:
    """A random number for each key, by the mixing function of SplitMix64."""
    bits = keys.numpy().astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return torch.from_numpy((bits >> np.uint64(2)).astype(np.int64))
