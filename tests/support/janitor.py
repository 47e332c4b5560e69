"""Ends a test's server even if the test run is killed, and so cleans up nothing itself."""

import subprocess
from contextlib import contextmanager

# `read` returns once the test run's end of the pipe is closed, which no signal can prevent.
_SCRIPT = 'read _; if [ -s "$1" ]; then kill -"$2" "$(head -n 1 "$1")"; sleep 1; fi; rm -rf "$3"'


@contextmanager
def janitor(folder, pid_file, signal):
    """Afterwards, the process that `pid_file` still names is signalled and `folder` is removed."""
    command = ["sh", "-c", _SCRIPT, "janitor", pid_file, signal, folder]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **quiet):
        yield
