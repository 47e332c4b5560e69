"""Finds a package's kinds by name, so that a new task, strategy, model or source is one file."""

import importlib
import pkgutil
from collections.abc import Collection
from typing import ClassVar, TypeVar


class Kind:
    names: ClassVar[Collection[str]] = ()
    """What a spec calls it."""


Base = TypeVar("Base", bound=Kind)


def find_kinds(package: str, base: type[Base]) -> dict[str, type[Base]]:
    kinds: dict[str, type[Base]] = {}
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        for value in vars(importlib.import_module(f"{package}.{found.name}")).values():
            if isinstance(value, type) and issubclass(value, base):
                # Its own names only, so that a subclass does not take its parent's place.
                for name in vars(value).get("names", ()):
                    if kinds.setdefault(name, value) is not value:
                        raise TypeError(f"{kinds[name]} and {value} both have the name {name!r}")
    return kinds
