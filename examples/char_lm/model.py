"""A small language model over characters, and its loss."""

import math

import torch.nn.functional as F
from sums import ALPHABET
from torch import nn


class CharModel(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.embedding = nn.Embedding(len(ALPHABET), width)
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, len(ALPHABET))
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        states, _ = self.recurrent(self.embedding(ids))
        return self.head(states)


def bits_per_character(scores, next_ids):
    """One value for each row, as every custom loss gives."""
    nats = F.cross_entropy(scores.transpose(1, 2), next_ids, reduction="none")
    return nats.mean(1) / math.log(2)
