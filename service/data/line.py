"""Bounds how many uploads or errands are under way, and how many of them are read at once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from service.errors import Rejection

READ_AT_ONCE = 2
MAX_IN_LINE = 64


class Line:
    """Used on the event loop only."""

    def __init__(self, what: str) -> None:
        self.turn = asyncio.Semaphore(READ_AT_ONCE)
        self._what = what
        self._length = 0

    @contextmanager
    def place(self) -> Iterator[None]:
        if self._length >= MAX_IN_LINE:
            detail = f"{MAX_IN_LINE} {self._what} are under way, which is the limit. Try later."
            raise Rejection(429, "busy", detail)
        self._length += 1
        try:
            yield
        finally:
            self._length -= 1
