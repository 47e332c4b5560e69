"""A peer's processes, as a benchmark sees them. They import once and serve many trials."""

import select
import socket
import statistics
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TextIO

from benchmarks.harness import ROOT, CannotRun, import_path, torchrun
from benchmarks.machine import accelerator_for
from benchmarks.peers.setting import Trial, TrialRequest
from tests.support.cluster import clean_environment

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


class Peer(ExitStack):
    def __init__(self, name: str, ranks: int, folder: Path) -> None:
        super().__init__()
        self._name, self._ranks, self._log = name, ranks, folder / f"{name}-{ranks}.log"
        self._connections: list[TextIO] = []
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        launcher = torchrun(ranks, folder) if ranks > 1 else [sys.executable]
        arguments = [name, accelerator_for(ranks), str(self._listener.getsockname()[1])]
        with self._log.open("wb") as output:
            self._process = subprocess.Popen(
                [*launcher, "-m", "benchmarks.peers", *arguments],
                cwd=ROOT,
                env=clean_environment() | _OFFLINE | {"PYTHONPATH": import_path(ROOT)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.callback(self._stop)

    def train(self, request: TrialRequest) -> Trial:
        self._await_ranks()
        with suppress(ConnectionError):
            for connection in self._connections:
                print(request.model_dump_json(), file=connection, flush=True)
            lines = [connection.readline() for connection in self._connections]
            if all(lines):
                trials = [Trial.model_validate_json(line) for line in lines]
                return Trial(
                    seconds=max(trial.seconds for trial in trials),
                    loss=statistics.mean(trial.loss for trial in trials),
                )
        raise self._failure()

    def _await_ranks(self) -> None:
        while len(self._connections) < self._ranks:
            if select.select([self._listener], [], [], 0.5)[0]:
                connection = self.enter_context(self._listener.accept()[0])
                self._connections.append(self.enter_context(connection.makefile("rw")))
            elif self._process.poll() is not None:
                raise self._failure()

    def _failure(self) -> CannotRun:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        return CannotRun(f"the peer {self._name} has failed:\n{self._log.read_text()[-4000:]}")

    def _stop(self) -> None:
        # torchrun passes the signal on to its ranks. Lightning only notes it.
        if self._ranks > 1:
            self._process.terminate()
        else:
            self._process.kill()
        self._process.wait()
