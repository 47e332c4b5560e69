"""Files that are fetched or decoded once, shared by processes, and kept within a size limit.

A file lock is the only bookkeeping, so a killed process leaves nothing to repair. Whoever fills an
entry locks it alone, whoever uses it shares the lock, and only unlocked entries are evicted.
"""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from trainport.files import PARTIAL_SUFFIX, publish

RETRY_SECONDS = 0.05


class Entry:
    """Held until it is closed or its process ends."""

    def __init__(self, path: Path, descriptor: int, *, is_ready: bool) -> None:
        self.path = path
        self.is_ready = is_ready
        self.partial = _partial(path)
        """Where to write an entry that is not ready. Write in place, and then `publish`."""
        self._descriptor = descriptor

    def publish(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        publish(self.partial, self.path)
        self.is_ready = True

    def close(self) -> None:
        if not self.is_ready:
            self.partial.unlink(missing_ok=True)
        os.close(self._descriptor)


class Cache(BaseModel):
    folder: Path
    limit_bytes: int

    def claim(self, key: str) -> Entry | None:
        """The entry, ready or the caller's to fill. None while another process fills it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / key
        if (descriptor := _lock(path, fcntl.LOCK_SH)) is not None:
            os.utime(descriptor)
            return Entry(path, descriptor, is_ready=True)
        if (descriptor := _lock(_partial(path), fcntl.LOCK_EX, os.O_CREAT)) is None:
            return None
        entry = Entry(path, descriptor, is_ready=False)
        if path.exists():
            entry.close()
            return None
        return entry

    def obtain(self, key: str, size_bytes: int, fill: Callable[[Path], None]) -> Path:
        """For a rank, which holds the entry for the rest of its life."""
        while (entry := self.claim(key)) is None:
            time.sleep(RETRY_SECONDS)
        if not entry.is_ready:
            try:
                self.make_room(size_bytes)
                fill(entry.partial)
                entry.publish()
            except BaseException:
                entry.close()
                raise
        return entry.path

    def make_room(self, size_bytes: int = 0) -> None:
        """Evict what was used longest ago, as far as nothing in use has to go."""
        found = []
        for path in self.folder.glob("*"):
            with suppress(FileNotFoundError):
                found.append((path, path.stat()))
        excess = size_bytes + sum(stat.st_size for _, stat in found) - self.limit_bytes
        for path, stat in sorted(found, key=lambda pair: pair[1].st_mtime_ns):
            is_due = excess > 0 or path.name.endswith(PARTIAL_SUFFIX)
            if is_due and (descriptor := _lock(path, fcntl.LOCK_EX)) is not None:
                path.unlink()
                os.close(descriptor)
                excess -= stat.st_size


def _partial(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL_SUFFIX)


def _lock(path: Path, kind: int, flags: int = 0) -> int | None:
    try:
        descriptor = os.open(path, os.O_RDWR | flags, 0o600)
    except FileNotFoundError:
        return None
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        # It may have been renamed or evicted between the opening and the lock.
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return descriptor
    os.close(descriptor)
    return None
