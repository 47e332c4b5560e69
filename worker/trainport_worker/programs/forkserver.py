"""Imports torch once, then forks supervisors for the launches, so that no job waits for an import.

It must only import. Running as much as one optimizer step would wake CUDA or start threads, and
neither survives a fork. That is also why this is not multiprocessing's fork server, which hides a
failed preload and cannot put a subreaper above its children.
"""

import gc
import importlib
import os
import pkgutil
import select
import signal
import socket
import sys
from contextlib import suppress

from trainport_worker.programs.supervisor import receive_launch, supervise
from trainport_worker.runtime.launch import exit_after

PRELOAD = [
    "trainport_worker.programs.rank",
    "trainport_worker.programs.calls",
    "trainport_worker.programs.serving.main",
    # The first optimizer would import this, which takes seconds.
    "torch._dynamo",
]
IDLE_SECONDS = 0.5
"""Supervisors that have finished wait this long for another launch."""


def serve(agent: socket.socket, *, for_hub: bool) -> None:
    # A signal to the whole service unit is the agent's to act on. This process ends with its pipe.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()  # Looking for garbage takes a fifth of the imports' time.
    for module in PRELOAD:
        pkgutil.resolve_name(module)  # As each process does: the first call compiles a pattern.
    if for_hub:
        _preload_hub()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A collection in a fork would write to every object's page, and so copy them all.
    gc.freeze()
    gc.enable()
    agent.send(sys.modules["torch"].__version__.encode())
    _pass_launches_on(agent)


def _pass_launches_on(agent: socket.socket) -> None:
    busy: set[socket.socket] = set()
    idle: list[socket.socket] = []
    while True:
        ready, _, _ = select.select([agent, *busy], [], [], IDLE_SECONDS if idle else None)
        while idle and not ready:
            idle.pop().close()
        # One that has died is among these, and shows once it is given a launch.
        idle += busy.intersection(ready)
        busy.difference_update(ready)
        if agent in ready:
            request, descriptors = receive_launch(agent)
            if not request:
                return
            busy.add(
                _reuse(idle, request, descriptors) or _fork([agent, *busy], request, descriptors)
            )
            for descriptor in descriptors:
                os.close(descriptor)


def _reuse(
    idle: list[socket.socket], request: bytes, descriptors: list[int]
) -> socket.socket | None:
    while idle:
        supervisor = idle.pop()
        with suppress(ConnectionError):
            supervisor.recv(16)
            socket.send_fds(supervisor, [request], descriptors)
            return supervisor
        supervisor.close()
    return None


def _fork(own: list[socket.socket], request: bytes, descriptors: list[int]) -> socket.socket:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        with exit_after():
            for connection in (ours, *own):
                connection.close()
            supervise(theirs, request, descriptors)
    theirs.close()
    return ours


def _preload_hub() -> None:
    cuda = sys.modules["torch"].cuda
    modules = ["transformers.models.auto.modeling_auto", "transformers.modeling_utils", "peft"]
    # Where there is a GPU, bitsandbytes asks CUDA about it at once.
    for module in [*modules, "timm", *["bitsandbytes"] * (not cuda.is_available())]:
        with suppress(Exception):  # The job that needs it will meet the same error, and report it.
            importlib.import_module(module)
    if cuda.is_initialized():  # No fork could use CUDA now, so begin again without these.
        os.set_inheritable(int(sys.argv[1]), True)
        os.execv(sys.executable, sys.orig_argv[:-1])


if __name__ == "__main__":
    with exit_after():
        serve(socket.socket(fileno=int(sys.argv[1])), for_hub="hub" in sys.argv[2:])
