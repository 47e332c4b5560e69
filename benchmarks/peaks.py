"""The most memory that a process has had."""

from contextlib import suppress
from pathlib import Path


def resident_peak(pid: int) -> int:
    """In bytes, with the pages of mapped files. 0 for a process that has ended."""
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    return 0
