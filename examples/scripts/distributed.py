"""An ordinary DistributedDataParallel script: torchrun --nproc-per-node 2 distributed.py"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(epochs: int, device: torch.device) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(1000, 10)
    dataset = TensorDataset(inputs, inputs @ torch.randn(10, 1) + 0.1 * torch.randn(1000, 1))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=50, sampler=sampler)
    model = nn.parallel.DistributedDataParallel(nn.Linear(10, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        total = 0.0
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(
            f"Rank {dist.get_rank()}, Epoch {epoch + 1}/{epochs}, Loss: {total / len(loader):.4f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args.epochs, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
