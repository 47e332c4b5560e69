"""How the ranks of a job find each other."""

import os
import socket
import traceback
from datetime import timedelta

from torch._C._distributed_c10d import FileStore, TCPStore

from trainport.kinds import STRATEGIES
from trainport.protocol import Exited
from trainport.resources import JobError
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.group import RankGroup
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import Finished, Joined, Network, RankRequest
from trainport_worker.runtime.network import family_of, unreachable_message

_CONNECT_SECONDS = 10
# The agent bounds the wait.
_NEVER = timedelta(days=1)


def join(request: RankRequest, hardware: Hardware, channel: Channel) -> RankGroup:
    group = RankGroup(request.rank, request.world_size)
    if request.network:
        _join_across_workers(request.network, group, hardware, channel)
    elif STRATEGIES[request.strategy].rank_per_device:
        # The ranks share a machine, so they meet in a file and listen on loopback alone.
        listen_on("lo")
        store = FileStore(str(request.scratch_dir / "rendezvous"), group.size)
        hardware.join_group(store, group.rank, group.size)
    return group


def listen_on(interface: str) -> None:
    """An operator's own choice stands: the fast network is often not the service's."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    # Without the sign, NCCL takes the name as a prefix.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def _join_across_workers(
    network: Network, group: RankGroup, hardware: Hardware, channel: Channel
) -> None:
    listen_on(network.interface)
    store = _open_store(network.host) if group.is_leader else None
    address = channel.await_meeting_point(store.port if store else None)
    host, port = address
    trouble = f"Rank {group.rank} at {network.host} cannot reach rank 0 at {host}, port {port}"
    try:
        if store is None:
            # The store is known to listen, and torch's client would keep trying for ever.
            socket.create_connection(address, _CONNECT_SECONDS).close()
            store = TCPStore(host, port, timeout=_NEVER)
        trouble = f"Rank {group.rank} at {network.host} cannot connect to the other ranks"
        hardware.join_group(store, group.rank, group.size)
    except (OSError, RuntimeError) as error:
        if "out of memory" in str(error):
            raise
        traceback.print_exc()
        message = unreachable_message(f"{trouble}: {str(error)[:500]}.")
        cause = JobError(code="unreachable", message=message, rank=group.rank)
        # The other side may just have ended, for a reason of its own.
        channel.finish(Finished(exit=Exited(outcome="crashed", error=cause), peer_lost=True))
    channel.send(Joined())


def _open_store(host: str) -> TCPStore:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((host, 0), family=family_of(host))
    port = listener.getsockname()[1]
    return TCPStore(
        host,
        port,
        is_master=True,
        timeout=_NEVER,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
