"""Files that are fetched or decoded once, shared by processes, and kept within a size limit.

A file lock is the only bookkeeping, so a killed process leaves nothing to repair. Whoever fills an
entry locks it alone, whoever uses it shares the lock, and only unlocked entries are evicted.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from pydantic import BaseModel

from trainport.files import PARTIAL_SUFFIX, publish

RETRY_SECONDS = 0.05
_FOLDER_SUFFIX, _CONTENTS_SUFFIX = ".folder", ".d"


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

    def obtain_folder(self, key: str, fill: Callable[[Path], None]) -> Path:
        """Like `obtain`. It is filled in place, and an entry beside it holds its size."""
        folder = self.folder / f"{key}{_CONTENTS_SUFFIX}"

        def fill_and_measure(entry: Path) -> None:
            try:
                fill(folder)
                entry.write_text(str(sum(path.lstat().st_size for path in folder.rglob("*"))))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise

        self.obtain(f"{key}{_FOLDER_SUFFIX}", 0, fill_and_measure)
        self.make_room()
        return folder

    def make_room(self, size_bytes: int = 0) -> None:
        """Evict what was used longest ago, as far as nothing in use has to go."""
        found = []
        for path in self.folder.glob("*"):
            with suppress(FileNotFoundError):
                if not path.is_dir():
                    stat = path.stat()
                    size = int(path.read_text()) if path.suffix == _FOLDER_SUFFIX else stat.st_size
                    found.append((stat.st_mtime_ns, path, size))
        excess = size_bytes + sum(size for *_, size in found) - self.limit_bytes
        for _, path, size in sorted(found):
            if (excess > 0 or path.name.endswith(PARTIAL_SUFFIX)) and _evict(path):
                excess -= size


def _evict(path: Path) -> bool:
    """False if it is in use."""
    with ExitStack() as locks:

        def take(path: Path, flags: int = 0) -> bool:
            if (descriptor := _lock(path, fcntl.LOCK_EX, flags)) is not None:
                locks.callback(os.close, descriptor)
            return descriptor is not None

        if not take(path):
            return False
        entry = path.with_name(path.name.removesuffix(PARTIAL_SUFFIX))
        if entry.suffix != _FOLDER_SUFFIX:
            path.unlink()
            return True
        # Under the filler's lock, so that none begins meanwhile and a half-removed one is swept.
        if path == entry:
            if not take(_partial(entry), os.O_CREAT):
                return False
            entry.unlink()
        if not entry.exists():
            shutil.rmtree(entry.with_suffix(_CONTENTS_SUFFIX), ignore_errors=True)
        _partial(entry).unlink()
        return True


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
