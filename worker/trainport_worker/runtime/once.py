"""Work that only one of a machine's ranks should do."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def made_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """The first rank to get here fills the folder, and the others wait for it and share it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            fill(partial)
            partial.rename(folder)
    return folder
