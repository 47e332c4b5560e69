"""One of the script's processes, as the host sees it: through three named pipes."""

import asyncio
import json
import os
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from trainport.reporting import MAX_EPOCH, MAX_NAME_CHARACTERS, MAX_STEP
from trainport_worker.programs.scripts.printed import MAX_LINE_CHARACTERS, Count, Reading

_READ_BYTES = 2**16
_MOST_LEFT_IN_A_PIPE = 2**20
_LAST_LINES = 300
_LINE_END = re.compile(rb"[\r\n]")


class _Pipe:
    """Held open for writing too, so that it never ends while its writers come and go."""

    def __init__(self, path: Path, take: Callable[[bytes], None]) -> None:
        os.mkfifo(path, 0o600)
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._take = take

    def read(self, most: int = _READ_BYTES) -> None:
        with suppress(BlockingIOError):
            self._take(os.read(self.descriptor, most))


class _Lines:
    """Each drawing of a progress bar counts as a line."""

    def __init__(self, take: Callable[[str], None], longest: int) -> None:
        self._take = take
        self._longest = longest
        self._unfinished = b""

    def feed(self, chunk: bytes) -> None:
        *lines, unfinished = _LINE_END.split(self._unfinished + chunk)
        self._unfinished = unfinished[: self._longest + 1]
        for line in filter(None, lines):
            if len(line) > self._longest:  # Half of 1.5e-05 would pass for another number.
                line = line[: self._longest].rstrip(b"0123456789.,eE+-")
            self._take(line.decode(errors="replace"))


class Rank:
    def __init__(self, number: int, index: int, folder: Path) -> None:
        self.number = number
        self.process: psutil.Process | None = None
        self.exit_code: int | None = None
        self.exited_at = self.heard_at = 0.0
        self.was_signalled = self.has_raised = False
        self.last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self.on_line: Callable[[str], None] = lambda _: None
        self.on_report: Callable[[Reading], None] = lambda _: None
        self._lines = _Lines(self._take_line, MAX_LINE_CHARACTERS)
        self._pipes = [
            _Pipe(folder / f"reports-{index}", _Lines(self._take_report, _READ_BYTES).feed),
            _Pipe(folder / f"output-{index}", self._take_output),
            _Pipe(folder / f"life-{index}", _Lines(self._take_news, _READ_BYTES).feed),
        ]

    def listen(self) -> asyncio.StreamReader:
        """Returns the output, which ends with `close`."""
        self._output = asyncio.StreamReader()
        for pipe in self._pipes:
            asyncio.get_running_loop().add_reader(pipe.descriptor, pipe.read)
        return self._output

    def close(self) -> None:
        for pipe in self._pipes:
            asyncio.get_running_loop().remove_reader(pipe.descriptor)
            pipe.read(_MOST_LEFT_IN_A_PIPE)
        self._lines.feed(b"\n")
        self._output.feed_eof()

    @property
    def is_running(self) -> bool:
        return self.exit_code is None

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.process:
                return [self.process, *self.process.children(recursive=True)]
        return []

    def signal(self, number: int) -> None:
        with suppress(psutil.Error):
            if self.process and self.is_running:
                self.process.send_signal(number)

    def _take_output(self, chunk: bytes) -> None:
        self.heard_at = time.monotonic()
        self._output.feed_data(chunk)
        self._lines.feed(chunk)

    def _take_line(self, line: str) -> None:
        self.last_lines.append(line)
        self.on_line(line)

    def _take_report(self, line: str) -> None:
        self.heard_at = time.monotonic()
        # `report` has checked all this, but anything can write to a pipe.
        with suppress(ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            epoch, given = json.loads(line)
            values = {n[:MAX_NAME_CHARACTERS]: float(given[n]) for n in given if n.isprintable()}
            epochs = min(int(values.pop("epochs", 0)), MAX_EPOCH)
            count = None
            if 0 <= values.get("step", -1) <= MAX_STEP:
                steps = values.pop("steps", 0)
                count = Count(int(values["step"]), int(steps) if 1 <= steps <= MAX_STEP else None)
            if epoch is None or 0 <= epoch <= MAX_EPOCH:
                is_partial = count is not None and "val_loss" not in values
                number = None if epoch is None else int(epoch)
                self.on_report(Reading(number, max(0, epochs), values, is_partial, count=count))

    def _take_news(self, line: str) -> None:
        what, number = line.split()
        if what == "exited":
            self.exit_code, self.exited_at = int(number), time.monotonic()
        elif what == "raised":
            self.has_raised = True
        else:
            with suppress(psutil.NoSuchProcess):
                self.process = psutil.Process(int(number))
