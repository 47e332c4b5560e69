"""The faults that a job can run into, in the agent or in a rank."""

import errno
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_SHARED_MEMORY = re.compile(r"/dev/shm|</torch_")
# By text, as only CUDA's own allocator has an exception class for this.
_NO_MEMORY = re.compile(
    r"can't allocate memory|Cannot allocate memory|out of memory|bad_alloc"
    r"|could not create a primitive$|^[\w.]*MemoryError\b"
    r"|_ALLOC(ATION)?_FAILED"  # cuBLAS and cuDNN 8; cuDNN 9
    r"|Failed to (CUDA (calloc|malloc|host alloc)|malloc)"  # NCCL
)
_PEER_LOST = re.compile(
    r"Connection (closed|reset) by|Broken pipe|remote process exited"
    r"|DistNetworkError|gloo/transport/tcp/pair"
)
_SILENT_SERVER_SECONDS = 60
MAX_TRACEBACK_CHARACTERS = 20_000


class JobFailure(Exception):
    """The job cannot go on, and the message says what its owner can do about it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Diverged(Exception):
    """A loss or a weight is no longer finite."""


def is_disk_full(error: BaseException) -> bool:
    # By text, since safetensors and torch pass on the system's words but not its number.
    text = str(error)
    return any(words in text for words in _NO_ROOM) and not _SHARED_MEMORY.search(text)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def tells_of_lost_peer(message: str) -> bool:
    """For an exception of torch's. It is only the echo of another rank's end."""
    return bool(_PEER_LOST.search(message))


def disk_full_message(folder: Path) -> str:
    return f"The worker's disk is full at {folder}. Free some space there."


@contextmanager
def bounded_silence() -> Iterator[None]:
    """A download is exempt from the stall limit, and torch's own have no timeout."""
    socket.setdefaulttimeout(_SILENT_SERVER_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(None)


def count_oom_kills() -> int:
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
