"""A file system that a test can really fill."""

import errno
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest


class SmallDisk:
    def __init__(self, folder):
        self.folder = folder
        self._filler = folder / "filler"

    def fill(self):
        """Call it again to take what has been freed since."""
        with self._filler.open("ab", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self):
        self._filler.unlink(missing_ok=True)


@contextmanager
def small_disk(folder, megabytes):
    """Yields None where this account may not mount."""
    Path(folder).mkdir(parents=True)
    mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        yield None
        return
    try:
        yield SmallDisk(Path(folder))
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def require(disk):
    if disk is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "This account may not mount a tmpfs."
        )
    return disk
