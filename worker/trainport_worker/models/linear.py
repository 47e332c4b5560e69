import math

from torch import Tensor, nn

from trainport_worker.models.model import Model


class FlatLinear(nn.Linear):
    """Its weights load into a plain `nn.Linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))


class LinearModel(Model):
    names = ("linear",)

    def build(self) -> nn.Module:
        return FlatLinear(math.prod(self.metadata.shape), self.metadata.outputs)
