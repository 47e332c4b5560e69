"""Room that is set aside beside an SQLite database, since deleting rows is a write too.

SQLite first appends each page that a transaction changes to its WAL. On a full disk, the calls
that would free space could not be committed.
"""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from trainport_service.storage import BLOCK_BYTES

MAX_BYTES = 256 * 2**20
_WAL_BYTES = 4 * 2**20
"""The size at which SQLite moves the WAL's pages into the database."""

is_allowed = ContextVar("is_allowed", default=False)
"""Whether the request at hand frees space, so that its writes may draw on the reserve."""


class Reserve:
    """For the thread that writes, so that no other write can take the room that is lent."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self.path = database.with_name(f"{database.name}.reserve")

    @contextmanager
    def lent(self) -> Iterator[None]:
        self.release()
        self._empty_wal()
        try:
            yield
        finally:
            self.refill()

    def release(self) -> None:
        with suppress(FileNotFoundError):
            os.truncate(self.path, 0)

    def refill(self) -> None:
        """Take as much as there is. What is missing is taken by a later call."""
        with suppress(OSError), self.path.open("ab", buffering=0) as file:
            disk = shutil.disk_usage(self.path)
            # A transaction may write each page twice: to the WAL, and to a statement's journal.
            needed = 2 * self._database.stat().st_size + _WAL_BYTES
            missing = min(needed, MAX_BYTES, disk.total // 4) - file.tell()
            if missing > disk.free:
                self._empty_wal()
            while missing > 0:  # Random, since a file system may compress.
                missing -= file.write(os.urandom(min(missing, BLOCK_BYTES)))

    def _empty_wal(self) -> None:
        """It gives up if there is no room for that either, or if a backup is reading."""
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(self._database, timeout=0.2)) as connection,
        ):
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
