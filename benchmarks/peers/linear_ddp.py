"""The linear job as an ordinary script for torchrun. Its argument is `cpu` or `cuda`."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def main(accelerator: str) -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if accelerator == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if accelerator == "cuda" else "gloo")
    torch.manual_seed(0)
    inputs, targets = (torch.randn(100, n)[rank::world_size].to(accelerator) for n in (10, 1))
    model = DistributedDataParallel(nn.Linear(10, 1).to(accelerator))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 11):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        if rank == 0:
            print(f"Epoch {epoch}, Loss: {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
