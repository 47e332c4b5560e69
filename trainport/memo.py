"""Keeps what is costly to derive from a model's metadata, for as long as the model is warm."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import TypeVar

Owner = TypeVar("Owner")
Derived = TypeVar("Derived")


def once_for_each(derive: Callable[[Owner], Derived]) -> Callable[[Owner], Derived]:
    """Like `functools.cache`, but by identity, and only for as long as the argument lives."""
    known: dict[int, Derived] = {}

    @wraps(derive)
    def remembered(owner: Owner) -> Derived:
        if id(owner) not in known:
            known[id(owner)] = derive(owner)
            weakref.finalize(owner, known.pop, id(owner), None)
        return known[id(owner)]

    return remembered
