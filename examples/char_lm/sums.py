"""A text to learn: sums in words, such as `three plus nine is twelve.`"""

import random
import string

import torch
from torch.utils.data import Dataset

ALPHABET = " ." + string.ascii_lowercase
NUMBERS = [
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
]


def encode(text):
    return torch.tensor([ALPHABET.index(character) for character in text])


class Sums(Dataset):
    """Each row is a stretch of text, and the same stretch one character on."""

    def __init__(self, rows=2000, length=48):
        self.rows, self.length = rows, length

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        # `random` is seeded for each row and epoch, so the number of ranks changes nothing.
        text = ""
        while len(text) <= self.length:
            a, b = random.randrange(10), random.randrange(10)
            text += f"{NUMBERS[a]} plus {NUMBERS[b]} is {NUMBERS[a + b]}. "
        ids = encode(text[: self.length + 1])
        return ids[:-1], ids[1:]
