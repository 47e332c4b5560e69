"""Running the `trainport` command as a user would."""

import io
import os
import pty
import signal
import subprocess
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.cluster import clean_environment, wait_until
from trainport import cli

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]


def run(*arguments, env=None, expect=0, **options):
    result = subprocess.run(
        [BIN / "trainport", *map(str, arguments)],
        env=clean_environment() | (env or {}),
        capture_output=True,
        text=True,
        **options,
    )
    assert result.returncode == expect, result.stdout + result.stderr
    return result


def call(*arguments, env=None, expect=0, input="", cwd="."):
    """As `run`, but in this process, which saves the time of starting one."""
    stdout, stderr = io.StringIO(), io.StringIO()
    content = input.encode() if isinstance(input, str) else input
    with (
        patch.dict(os.environ, clean_environment() | (env or {}), clear=True),
        patch("sys.stdin", io.TextIOWrapper(io.BytesIO(content))),
        chdir(cwd),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as ended,
    ):
        cli.run(list(map(str, arguments)))
    assert ended.value.code == expect, stdout.getvalue() + stderr.getvalue()
    return subprocess.CompletedProcess(arguments, expect, stdout.getvalue(), stderr.getvalue())


def in_terminal(*arguments):
    """All that the command writes to a terminal."""
    ours, theirs = pty.openpty()
    command = [BIN / "trainport", *arguments]
    environment = clean_environment() | {"TERM": "xterm", "COLUMNS": "200"}
    written = b""
    with subprocess.Popen(command, env=environment, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as screen, suppress(OSError):
            while chunk := screen.read(4096):
                written += chunk
    return written.decode()


@contextmanager
def started(*arguments, log, env=None, **options):
    """The command in the background, leading a process group as it would in a terminal."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            [BIN / "trainport", *map(str, arguments)],
            env=clean_environment() | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # A shell's background job ignores SIGINT, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )

    def says(text):
        def found():
            exited = process.poll() is not None
            written = log.read_text()
            assert text in written or not exited, written
            return text in written

        wait_until(found, repr(text), timeout=120)
        return log.read_text()

    process.says = says
    try:
        yield process
    finally:
        process.kill()
        process.wait()
