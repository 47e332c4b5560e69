"""How a backup keeps the service from removing the files that it has yet to copy.

The backup locks a file and only then takes its snapshot of the database. The service looks at the
lock after a commit and before it removes the files that the commit made obsolete. So a file that it
removes is in no snapshot. The lock ends with the backup's process, however that ends.
"""

import fcntl
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainport_service.errors import CannotStart

_NAME = "backup.lock"
_TRIES = 20


@contextmanager
def hold(data_dir: Path) -> Iterator[Callable[[], object]]:
    """Yields a function to call once the snapshot is taken: later files need not be held."""
    with (data_dir / _NAME).open("ab", buffering=0) as file:
        os.fchmod(file.fileno(), 0o644)  # The service must be able to open it, whoever made it.
        for _ in range(_TRIES):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:  # Perhaps only the service, having a look.
                time.sleep(0.05)
        else:
            raise CannotStart(f"Another backup of {data_dir} is running. Wait for its end.")
        file.truncate(0)
        yield lambda: file.write(b"The snapshot was taken when this was written.\n")


def held_until(data_dir: Path) -> float | None:
    """Files that were written up to this time must stay. None if no backup runs."""
    try:
        file = (data_dir / _NAME).open("rb")
    except OSError:
        return None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            state = os.fstat(file.fileno())
            return state.st_mtime if state.st_size else math.inf
    return None
