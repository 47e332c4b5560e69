import math

from torch import nn

from trainport_worker.models.model import Model


class MLPModel(Model):
    names = ("mlp",)

    def build(self) -> nn.Module:
        spec, width = self.metadata.model, math.prod(self.metadata.shape)
        layers: list[nn.Module] = [nn.Flatten()]
        for hidden in spec.hidden or []:
            layers.append(nn.Linear(width, hidden))
            if spec.batch_norm:
                layers.append(nn.BatchNorm1d(hidden))
            layers.append(nn.ReLU(inplace=True))
            if spec.dropout:
                layers.append(nn.Dropout(spec.dropout))
            width = hidden
        return nn.Sequential(*layers, nn.Linear(width, self.metadata.outputs))
