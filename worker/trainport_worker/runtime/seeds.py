"""Every random draw of a job, derived from its seed and from nothing about the hardware."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(seed: int, *purpose: str | int) -> int:
    """32 bits, because torch's CPU generator ignores the rest."""
    digest = hashlib.blake2s(repr((seed, *purpose)).encode(), digest_size=4).digest()
    return int.from_bytes(digest)


def seed_python(seed: int) -> None:
    """The global generators that users' code draws from besides torch's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def generator(seed: int, *purpose: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, *purpose))


def epoch_order(rows: int, seed: int, epoch: int) -> torch.Tensor:
    return torch.randperm(rows, generator=generator(seed, "order", epoch))
