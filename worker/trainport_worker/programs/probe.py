"""Tries a GPU, in a process of its own."""

import os
import socket

import torch


def probe_cuda(channel: socket.socket) -> None:
    """Exits with 1 unless this process can compute on its GPU. Its last line then says why."""
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except Exception as error:
        # Only the first line of a CUDA error tells the cause. The rest is advice on debugging.
        print(f"{type(error).__name__}: {error}".splitlines()[0], flush=True)
        os._exit(1)
