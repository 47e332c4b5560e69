import math

from torch import nn

from trainport.metadata import ModelMetadata


def build(metadata: ModelMetadata) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    width = math.prod(metadata.shape)
    for hidden in metadata.model.hidden or []:
        layers.append(nn.Linear(width, hidden))
        if metadata.model.batch_norm:
            layers.append(nn.BatchNorm1d(hidden))
        layers.append(nn.ReLU(inplace=True))
        if metadata.model.dropout:
            layers.append(nn.Dropout(metadata.model.dropout))
        width = hidden
    return nn.Sequential(*layers, nn.Linear(width, metadata.outputs))
