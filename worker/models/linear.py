import math

from torch import Tensor, nn

from trainport.card import Card


class FlatLinear(nn.Linear):
    """Its weights load into a plain `nn.Linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))


def build(card: Card) -> nn.Module:
    return FlatLinear(math.prod(card.shape), card.outputs)
