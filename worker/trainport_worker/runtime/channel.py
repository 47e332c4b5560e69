"""A rank's end of its socket to the agent."""

import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from pydantic import BaseModel

from trainport.protocol import Warned
from trainport.resources import JobWarning
from trainport_worker.runtime.messages import Arrived, Beat, Control, encode


class Channel:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._unread = b""
        self._sending = threading.Lock()
        self._busy_depth = 0

    def send(self, message: BaseModel) -> None:
        with self._sending:
            self._agent.sendall(encode(message))

    def warn(self, code: str, message: str) -> None:
        self.send(Warned(warning=JobWarning(code=code, message=message)))

    @contextmanager
    def busy(self) -> Iterator[None]:
        """The block may take any time without counting as a stall."""
        self.send(Beat(busy=True))
        self._busy_depth += 1
        try:
            yield
        finally:
            self._busy_depth -= 1
            self.send(Beat(busy=self._busy_depth > 0))

    def read_line(self) -> bytes:
        while b"\n" not in self._unread:
            self._receive()
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def latest_line(self) -> bytes | None:
        """The last of the lines that have arrived, without waiting for one."""
        with suppress(BlockingIOError):
            self._receive(socket.MSG_DONTWAIT)
        lines, _, self._unread = self._unread.rpartition(b"\n")
        return lines.rpartition(b"\n")[2] or None

    def await_meeting_point(self, own_port: int | None) -> tuple[str, int]:
        """Rank 0's host and port, once the ranks of all workers have arrived."""
        self.send(Arrived(port=own_port))
        while not (address := Control.model_validate_json(self.read_line()).meet_at):
            pass
        return address

    def finish(self, last_words: BaseModel) -> NoReturn:
        """Then wait to be killed. To exit would break the peers' connections and blur the cause."""
        sys.stdout.flush()
        sys.stderr.flush()
        self.send(last_words)
        while True:
            self._receive()

    def close(self) -> None:
        """For a fork, which has no business with the agent."""
        self._agent.close()

    def _receive(self, flags: int = 0) -> None:
        received = self._agent.recv(2**16, flags)
        if not received:
            os._exit(1)
        self._unread += received
