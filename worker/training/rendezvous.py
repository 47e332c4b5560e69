"""How the ranks of `ddp` find each other."""

import os

import torch.distributed as dist

from worker.channel import Channel
from worker.messages import RankOrder
from worker.training.group import RankGroup
from worker.training.hardware import Hardware


def join(order: RankOrder, hardware: Hardware, channel: Channel) -> RankGroup:
    group = RankGroup(order.rank, order.world_size)
    if order.strategy == "ddp":
        # The ranks share a machine, so they meet in a file and listen on loopback alone.
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore(str(order.scratch_dir / "rendezvous"), group.size)
        hardware.join_group(store, group.rank, group.size)
    return group
