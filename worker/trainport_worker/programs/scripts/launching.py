"""Starts a script's processes on this machine: under torchrun for `ddp`, else just the one."""

import os
import socket
import sys
from pathlib import Path

import torch.distributed.run as torchrun
from torch._C._distributed_c10d import TCPStore

from trainport.kinds import STRATEGIES
from trainport_worker.programs.scripts import shim
from trainport_worker.programs.scripts.endings import Unreachable
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.launch import exit_after
from trainport_worker.runtime.messages import Joined, ScriptRequest
from trainport_worker.runtime.network import family_of, unreachable_message
from trainport_worker.runtime.rendezvous import listen_on

_CONNECT_SECONDS = 10


def launch(request: ScriptRequest, pipes: Path, channel: Channel) -> int:
    """Returns the pid of the process above the ranks. Call it before any thread is started."""
    command = [sys.executable, "-I", "-S", shim.__file__, str(pipes)]
    if not STRATEGIES[request.strategy].rank_per_device:
        return os.posix_spawn(sys.executable, command, os.environ)
    listen_on(request.network.interface if request.network else "lo")
    listener, address = _meet(request, channel)
    # A fork has torch imported already, which saves seconds.
    if (pid := os.fork()) == 0:
        with exit_after():
            channel.close()
            _torchrun(request, listener, address, command)
    if listener:
        listener.close()
    return pid


def _meet(request: ScriptRequest, channel: Channel) -> tuple[socket.socket | None, tuple[str, int]]:
    host = request.network.host if request.network else "127.0.0.1"
    listener = (
        socket.create_server((host, 0), family=family_of(host)) if request.node == 0 else None
    )
    port = listener.getsockname()[1] if listener else 0
    if request.network is None:
        return listener, (host, port)
    address = channel.await_meeting_point(port or None)
    if listener is None:
        try:
            socket.create_connection(address, _CONNECT_SECONDS).close()
        except OSError as error:
            trouble = f"{host} cannot reach rank 0 at {address[0]}, port {address[1]}: {error}."
            raise Unreachable(unreachable_message(trouble)) from error
    channel.send(Joined())
    return listener, address


def _torchrun(
    request: ScriptRequest,
    listener: socket.socket | None,
    address: tuple[str, int],
    command: list[str],
) -> None:
    host, port = address
    # torchrun would bind the port itself, on every interface. It shares this store instead.
    store = listener and TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    options = {
        "nnodes": request.nodes,
        "node-rank": request.node,
        "nproc-per-node": len(request.ranks),
        "master-addr": host,
        "master-port": port,
        "local-addr": request.network.host if request.network else host,
        "rdzv-id": request.job_id,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    torchrun.run(torchrun.parse_args([*flags, "--no-python", *command]))
    del store
