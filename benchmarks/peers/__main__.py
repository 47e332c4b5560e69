"""One rank of a peer: `NAME ACCELERATOR PORT`. It trains when told to, and sleeps in between."""

import importlib
import os
import socket
import sys

import torch
import torch.distributed as dist

from benchmarks.machine import core_count
from benchmarks.peers.setting import Setting, TrialRequest


def main(name: str, accelerator: str, port: int) -> None:
    peer = importlib.import_module(f"benchmarks.peers.{name}")
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    # torchrun would give each rank one thread, however many cores there are.
    torch.set_num_threads(max(1, core_count() // ranks))
    device = torch.device("cpu")
    if accelerator == "cuda":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cuda.matmul.allow_tf32 = True
    if ranks > 1:
        dist.init_process_group("nccl" if accelerator == "cuda" else "gloo")
    with (
        socket.create_connection(("127.0.0.1", port)) as connection,
        connection.makefile() as requests,
    ):
        for line in requests:
            torch.manual_seed(0)
            if ranks > 1:
                dist.barrier()
            trial = peer.train(Setting(TrialRequest.model_validate_json(line), device, ranks))
            connection.sendall(trial.model_dump_json().encode() + b"\n")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
