"""The shared disk from which a worker may read in place."""

from contextlib import suppress
from pathlib import Path


def find_folder(data_root: Path | None, path: str) -> Path | None:
    """The folder at `path` under the root, if it is there and no link leads out of the root."""
    if data_root is not None:
        with suppress(OSError, RuntimeError):
            folder = (data_root / path).resolve()
            if folder.is_relative_to(data_root.resolve()) and folder.is_dir():
                return folder
    return None
