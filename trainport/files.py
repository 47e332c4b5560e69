"""Writing a file so that it is there whole or not at all."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def partial_path(path: Path) -> Path:
    """A fresh temporary name beside `path`."""
    return path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")


def publish(partial: Path, path: Path) -> None:
    """Rename a finished file, such that a power cut leaves the old content or the new."""
    sync_to_disk(partial)
    partial.replace(path)
    sync_to_disk(path.parent)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It becomes `path` only if the block succeeds."""
    partial = partial_path(path)
    try:
        yield partial
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync_to_disk(path: Path) -> None:
    """A file's content, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
