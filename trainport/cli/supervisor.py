"""`trainport up`: the service and a worker as children that start and end together."""

import ctypes
import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import IO, cast

from trainport.cli.options import variable_for
from trainport.cli.output import ExitCode, harmless

TICK_SECONDS = 0.1
HURRIED_STOP_SECONDS = 5
PR_SET_PDEATHSIG = 1


def command_line(program: str) -> list[str]:
    # -P keeps modules in the current folder from shadowing ours.
    return [sys.executable, "-P", "-m", f"trainport_{program}"]


def run_together(
    service_environment: dict[str, str],
    worker_environment: dict[str, str],
    *,
    worker_may_leave: bool,
) -> ExitCode:
    """Run both until a signal comes or one of them exits, and return the exit code."""
    family = _Family()
    service = family.start("service", service_environment, r"listening on (http://\S+)")
    if family.run_until(lambda: service.ready is not None) and service.ready:
        url = service.ready[1]
        worker = family.start(
            "worker", worker_environment | {variable_for("url"): url}, "is online"
        )
        if family.run_until(lambda: worker.ready is not None):
            _write(
                sys.stdout, f"Trainport is up. Ctrl-C stops it.\n  API:  {url}\n  Docs: {url}/docs"
            )
            family.run_until(lambda: False)

    gone = [child for child in family.children if not child.is_running()]
    family.stop()
    code = ExitCode.OK
    for child in family.children:
        status = child.process.returncode
        if child in gone:
            in_order = status == 0 and worker_may_leave and child is not service
        else:
            in_order = status in (0, -signal.SIGTERM) or bool(gone)
        if not in_order:
            how = f"was killed by signal {-status}" if status < 0 else f"exited with code {status}"
            _write(sys.stderr, f"Error: The {child.name} {how}, and Trainport has stopped.")
            code = ExitCode.REFUSED if status == ExitCode.REFUSED else ExitCode.FAILED
    return code


class _Child:
    def __init__(self, name: str, environment: dict[str, str], ready_pattern: str) -> None:
        self.name = name
        self.ready: re.Match[str] | None = None
        self._ready_pattern = ready_pattern
        self._unfinished = b""
        self.process = subprocess.Popen(
            command_line(name),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Out of reach of the terminal's Ctrl-C, which would end both at the same moment.
            start_new_session=True,
            preexec_fn=_tie_to(os.getpid()),
        )
        self.output = cast(IO[bytes], self.process.stdout)

    def is_running(self) -> bool:
        return self.process.poll() is None

    def relay(self) -> bool:
        """Pass on what it has written. False once it has closed its output."""
        chunk = os.read(self.output.fileno(), 2**16)
        *lines, self._unfinished = (self._unfinished + (chunk or b"\n")).split(b"\n")
        for line in (line.decode(errors="replace") for line in lines if line):
            self.ready = self.ready or re.search(self._ready_pattern, line)
            _write(sys.stderr, f"{self.name:7} | {harmless(line)}")
        return bool(chunk)


class _Family:
    def __init__(self) -> None:
        self.children: list[_Child] = []
        self._outputs = selectors.DefaultSelector()
        self._asked_to_stop = self._asked_to_hurry = False
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # It is ignored under nohup.
            signal.signal(signal.SIGHUP, self._on_signal)

    def start(self, name: str, environment: dict[str, str], ready_pattern: str) -> _Child:
        child = _Child(name, environment, ready_pattern)
        self.children.append(child)
        self._outputs.register(child.output, selectors.EVENT_READ, child)
        return child

    def run_until(self, condition: Callable[[], bool]) -> bool:
        """False if a signal or a child's exit came first."""
        while not self._asked_to_stop and all(child.is_running() for child in self.children):
            if condition():
                return True
            self._relay(TICK_SECONDS)
        return False

    def stop(self) -> None:
        """End the worker first: it needs the service to take its jobs' checkpoints."""
        if self._asked_to_stop:
            _write(sys.stderr, "Stopping. Running jobs are checkpointed; Ctrl-C again skips that.")
        for child in reversed(self.children):
            child.process.terminate()
            while child.is_running() and self.children[0].is_running() and not self._asked_to_hurry:
                self._relay(TICK_SECONDS)
            self._hurry(child)
        while self._relay(0):
            pass
        for child in self.children:
            child.output.close()

    def _hurry(self, child: _Child) -> None:
        deadline = time.monotonic() + HURRIED_STOP_SECONDS
        while child.is_running():
            self._relay(TICK_SECONDS)
            # A repeated SIGTERM makes either program quit at once.
            child.process.terminate() if time.monotonic() < deadline else child.process.kill()

    def _relay(self, timeout: float) -> bool:
        readable = self._outputs.select(timeout)
        for key, _ in readable:
            if not key.data.relay():
                self._outputs.unregister(key.fileobj)
        return bool(readable)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        # A closing terminal may send SIGHUP twice, which is no call for haste.
        self._asked_to_hurry |= self._asked_to_stop and number != signal.SIGHUP
        self._asked_to_stop = True


def _tie_to(parent: int) -> Callable[[], None] | None:
    """What a child runs first, so that Linux kills it should its parent be killed."""
    if sys.platform != "linux":  # The worker will say that it needs Linux.
        return None
    prctl = ctypes.CDLL(None).prctl

    def tie() -> None:
        prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)

    return tie


def _write(stream: IO[str], text: str) -> None:
    # A terminal that is gone must not keep the jobs from their checkpoints.
    with suppress(OSError):
        print(text, file=stream, flush=True)
