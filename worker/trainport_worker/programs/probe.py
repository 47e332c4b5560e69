"""Tries a GPU, in a process of its own."""

import socket

import torch


def probe_cuda(channel: socket.socket) -> None:
    """Raises unless this process can compute on its GPU."""
    torch.ones(1, device="cuda").add_(1).item()
