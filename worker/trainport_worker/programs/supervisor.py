"""The parent of one launch's processes. When the agent's socket closes, it kills them all.

It is a subreaper, so a process that detaches itself still ends up as its child. It runs no
training code, so nothing can keep it from noticing. To the agent it writes its own pid, then
`index code` for each process that exits by itself, and an empty line once none is left. Then it
offers to take another launch: to fork a process with torch in it, and to end one, is not cheap.
"""

import ctypes
import os
import select
import signal
import socket
import time
from contextlib import suppress

import psutil

from trainport_worker.runtime.launch import (
    DUMP_COMMAND,
    DUMP_SIGNAL,
    MAX_PROCESSES,
    Launch,
    become,
    exit_after,
)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def receive_launch(sender: socket.socket) -> tuple[bytes, list[int]]:
    """The request is empty once the sender has hung up."""
    return socket.recv_fds(sender, 2**20, 1 + 2 * MAX_PROCESSES)[:2]


def supervise(server: socket.socket, request: bytes, descriptors: list[int]) -> None:
    """One launch after another, until the fork server hangs up."""
    os.setsid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with suppress(ConnectionError):
        while request:
            launch = Launch.model_validate_json(request)
            indices: dict[int, int] = {}
            with socket.socket(fileno=descriptors[0]) as agent:
                try:
                    agent.sendall(b"%d\n" % os.getpid())
                    _fork_all(launch, [agent, server], descriptors[1:], indices)
                    _watch(agent, indices)
                finally:
                    _kill_descendants(list(indices))
                server.send(b"idle")  # First, since the agent may launch again at once.
                with suppress(ConnectionError):
                    agent.sendall(b"\n")
            request, descriptors = receive_launch(server)


def _fork_all(
    launch: Launch, own: list[socket.socket], descriptors: list[int], indices: dict[int, int]
) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for index in range(len(launch.environments)):
        channel, output, *descriptors = descriptors
        if (pid := os.fork()) == 0:
            with exit_after():
                # For the one case that the supervisor cannot see to: its own death.
                _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
                for connection in own:
                    connection.close()
                for descriptor in descriptors:
                    os.close(descriptor)
                become(launch, index, channel, output)
        indices[pid] = index
        os.close(channel)
        os.close(output)


def _watch(agent: socket.socket, indices: dict[int, int]) -> None:
    child_exited, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        with suppress(ChildProcessError):
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = exited
                if pid in indices:
                    agent.sendall(
                        b"%d %d\n" % (indices.pop(pid), os.waitstatus_to_exitcode(status))
                    )
        ready, _, _ = select.select([agent.fileno(), child_exited], [], [])
        if child_exited in ready:
            os.read(child_exited, 4096)
        if agent.fileno() in ready:
            if agent.recv(1) != DUMP_COMMAND:
                break
            for pid in indices:
                os.kill(pid, DUMP_SIGNAL)
                os.kill(pid, signal.SIGCONT)
    signal.set_wakeup_fd(-1)
    os.close(child_exited)
    os.close(wakeup)


def _kill_descendants(children: list[int]) -> None:
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    for pid in children:
        os.waitpid(pid, 0)
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for orphan in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        orphan.kill()
                time.sleep(0.005)
