"""An ordinary DataParallel script: python data_parallel.py"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(1000, 10)
targets = inputs @ torch.randn(10, 1) + 0.1 * torch.randn(1000, 1)
loader = DataLoader(TensorDataset(inputs, targets), batch_size=100, shuffle=True)

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.DataParallel(nn.Linear(10, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for epoch in range(args.epochs):
    total = 0.0
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"Epoch {epoch + 1}, Loss: {total / len(loader):.4f}")
