import math

from torch import Tensor, nn

from trainport.metadata import ModelMetadata


class FlatLinear(nn.Linear):
    """Its weights load into a plain `nn.Linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))


def build(metadata: ModelMetadata) -> nn.Module:
    return FlatLinear(math.prod(metadata.shape), metadata.outputs)
