"""Keeps a process's secrets from other processes, such as a job's ranks."""

import ctypes
import os
import re
import sys

_PR_SET_DUMPABLE = 4
# In a command line, where a NUL ends each argument. The group that matches is the secret.
_SECRET_ARGUMENT = re.compile(
    rb"\0--(?:api-key|database-url)[\0=]([^\0]+)|://([^\0/]+)@|\0(tpk_[^\0]+)"
)


def conceal_arguments() -> None:
    """Blank keys and passwords in what `ps` shows of this process. `sys.argv` is a copy."""
    if sys.platform != "linux":
        return
    # The C library keeps the address of the first argument, which the others follow.
    start = end = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name").value or 0
    expected = b"\0".join(map(os.fsencode, sys.orig_argv))
    for argument in expected.split(b"\0"):
        if not start or ctypes.string_at(end) != argument:
            return  # Something else has set the title.
        end += len(argument) + 1
    for match in _SECRET_ARGUMENT.finditer(expected):
        first, last = match.span(match.lastindex or 0)
        ctypes.memset(start + first, ord("*"), last - first)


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


def conceal_but_keep(*names: str) -> None:
    """These variables stay for the process's own use, but no longer where /proc shows them."""
    secrets = {name: os.environ[name] for name in names if name in os.environ}
    conceal(*secrets)
    os.environ.update(secrets)
