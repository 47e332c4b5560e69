"""A request to start processes, and the first steps of each of them."""

import faulthandler
import os
import pkgutil
import random
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import BaseModel

# One message carries at most 253 descriptors, and each process takes two.
MAX_PROCESSES = 126
DUMP_SIGNAL = signal.SIGUSR1
DUMP_COMMAND = b"d"


class Launch(BaseModel):
    """It comes with the supervisor's socket, then a socket and an output pipe for each process."""

    entry: str
    """`module:function`. The function is given the process's socket."""
    environments: list[dict[str, str]]
    spawn: bool = False
    """Start a fresh interpreter, for machines on which a fork cannot use CUDA."""


@contextmanager
def exit_after() -> Iterator[None]:
    """End the process after the block, so that a fork never returns into its parent's code."""
    code = 1
    try:
        yield
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def become(launch: Launch, index: int, channel: int, output: int) -> None:
    """Turn a fresh fork into process `index` of a launch."""
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.environ.update(launch.environments[index])
    os.set_inheritable(channel, launch.spawn)
    if launch.spawn:
        os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, launch.entry, str(channel)])
    tempfile.tempdir = None
    random.seed()
    _enter(launch.entry, channel)


def _enter(entry: str, channel: int) -> None:
    # Both are handled in C, so they work while native code holds the GIL.
    faulthandler.enable()
    faulthandler.register(DUMP_SIGNAL)
    pkgutil.resolve_name(entry)(socket.socket(fileno=channel))


if __name__ == "__main__":
    with exit_after():
        _enter(sys.argv[1], int(sys.argv[2]))
