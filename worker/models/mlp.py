import math

from torch import nn

from trainport.card import Card


def build(card: Card) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    width = math.prod(card.shape)
    for hidden in card.model.hidden or []:
        layers.append(nn.Linear(width, hidden))
        if card.model.batch_norm:
            layers.append(nn.BatchNorm1d(hidden))
        layers.append(nn.ReLU(inplace=True))
        if card.model.dropout:
            layers.append(nn.Dropout(card.model.dropout))
        width = hidden
    return nn.Sequential(*layers, nn.Linear(width, card.outputs))
