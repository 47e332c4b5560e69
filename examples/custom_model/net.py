"""A residual network for rows of numbers. It has no line about devices or ranks."""

from torch import nn


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout)
        )

    def forward(self, x):
        return x + self.layers(x)


class ResidualNet(nn.Module):
    # Trainport fills in `in_features` and `num_classes`, since `args` leaves them out.
    def __init__(self, in_features, num_classes, width=64, depth=2, dropout=0.1):
        super().__init__()
        self.stem = nn.Linear(in_features, width)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(depth)))
        self.head = nn.Linear(width, num_classes)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x.flatten(1))))
