"""Keeps a process's secrets from other processes of its account, such as a job's ranks."""

import ctypes
import os
import sys

_PR_SET_DUMPABLE = 4


def conceal(*variables: str) -> None:
    """Forget these variables, and close this process's memory to debuggers other than root's."""
    if sys.platform != "linux" or not any(map(os.environ.get, variables)):
        return
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_void_p
    for name in variables:
        if value := os.environb.get(name.encode()):
            # /proc/PID/environ shows the bytes that the process began with, even once unset.
            ctypes.memset(libc.getenv(name.encode()), 0, len(value))
            del os.environ[name]
    libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))
