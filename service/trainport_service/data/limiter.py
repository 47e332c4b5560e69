"""Bounds how many uploads or worker calls are under way, and how many are read at once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from trainport_service.errors import Rejection

READ_AT_ONCE = 2
MAX_UNDER_WAY = 64


class Limiter:
    """Used on the event loop only."""

    def __init__(self, what: str) -> None:
        self.readers = asyncio.Semaphore(READ_AT_ONCE)
        self.fetchers = asyncio.Semaphore(READ_AT_ONCE)
        self._what = what
        self._length = 0

    @contextmanager
    def place(self) -> Iterator[None]:
        if self._length >= MAX_UNDER_WAY:
            detail = f"{MAX_UNDER_WAY} {self._what} are under way, which is the limit. Try later."
            raise Rejection(429, "busy", detail)
        self._length += 1
        try:
            yield
        finally:
            self._length -= 1
