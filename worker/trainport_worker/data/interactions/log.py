"""Each user's distinct items, stored end to end."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trainport.ranking import LOG_PREFIX


class Pairs(NamedTuple):
    """Users and items by their places, from 1. A strength of 0 means seen and not liked."""

    users: Tensor
    items: Tensor
    strengths: Tensor

    @property
    def keys(self) -> Tensor:
        """They sort by user, and then by item."""
        return self.users << 32 | self.items

    def take(self, which: Tensor) -> "Pairs":
        return Pairs(*(column[which] for column in self))

    def without(self, others: "Pairs") -> "Pairs":
        return self.take(~torch.isin(self.keys, others.keys, assume_unique=True))

    def plus(self, others: "Pairs") -> "Pairs":
        """A pair that both have keeps the strength that it has here."""
        return Pairs(*map(torch.cat, zip(self, others.without(self), strict=True)))


class Log(NamedTuple):
    starts: Tensor
    """User `u` has the entries from `starts[u]` up to `starts[u + 1]`. User 0 has none."""
    items: Tensor
    strengths: Tensor

    @classmethod
    def of(cls, pairs: Pairs, users: int) -> "Log":
        pairs = pairs.take(pairs.keys.argsort())
        starts = torch.searchsorted(pairs.users, torch.arange(users + 2))
        return cls(starts, pairs.items.int(), pairs.strengths.float())

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> "Log":
        return cls(*(state[LOG_PREFIX + name] for name in cls._fields))

    def state(self) -> dict[str, Tensor]:
        return {LOG_PREFIX + name: tensor for name, tensor in self._asdict().items()}

    def pairs(self) -> Pairs:
        return Pairs(torch.repeat_interleave(self.starts.diff()), self.items.long(), self.strengths)

    def liked_by_each_user(self) -> Tensor:
        before = torch.cat([self.starts[:1], (self.strengths > 0).cumsum(0)])
        return before[self.starts].diff()

    def likers_of_each_item(self, items: int) -> Tensor:
        return self.items[self.strengths > 0].bincount(minlength=1 + items)

    def rows(self, users: Tensor) -> tuple[Tensor, Tensor]:
        """These users' items and strengths, padded with zeros to the longest."""
        starts, ends = self.starts[users, None], self.starts[users + 1, None]
        places = starts + torch.arange(max(1, int((ends - starts).max())))
        is_real = places < ends
        places = places * is_real
        return self.items[places].long() * is_real, self.strengths[places] * is_real
