"""The shared disk from which a worker may read in place."""

from contextlib import suppress
from pathlib import Path


def find_path(data_root: Path | None, path: str) -> Path | None:
    """The file or folder at `path` under the root, if no link leads out of the root."""
    if data_root is not None:
        with suppress(OSError, RuntimeError):
            found = (data_root / path).resolve()
            if found.is_relative_to(data_root.resolve()) and (found.is_dir() or found.is_file()):
                return found
    return None


def find_folder(data_root: Path | None, path: str) -> Path | None:
    found = find_path(data_root, path)
    return found if found and found.is_dir() else None
