from torch import Tensor, nn

from trainport.metadata import ModelMetadata, RatingInputs

_INITIAL_SPREAD = 0.01


class MatrixFactorization(nn.Module):
    """Row 0 of each table stays zero, so a stranger gets the mean and the other side's bias."""

    def __init__(self, users: int, items: int, factors: int, regularization: float) -> None:
        super().__init__()
        self._regularization = regularization
        self.user_factors = _table(users, factors, _INITIAL_SPREAD)
        self.item_factors = _table(items, factors, _INITIAL_SPREAD)
        self.user_bias = _table(users, 1, 0)
        self.item_bias = _table(items, 1, 0)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        match = (self.user_factors(users) * self.item_factors(items)).sum(1, keepdim=True)
        ratings: Tensor = match + self.user_bias(users) + self.item_bias(items)
        return ratings

    def penalty(self, users: Tensor, items: Tensor) -> Tensor:
        """For each rating, where weight decay is for each step, so it suits any data size."""
        vectors: Tensor = self.user_factors(users).square() + self.item_factors(items).square()
        return self._regularization * vectors.sum()


def _table(rows: int, width: int, spread: float) -> nn.Embedding:
    table = nn.Embedding(1 + rows, width, padding_idx=0)
    table.weight.detach().mul_(spread)
    return table


def build(metadata: ModelMetadata) -> nn.Module:
    assert isinstance(metadata.inputs, RatingInputs)
    users, items = len(metadata.inputs.users), len(metadata.inputs.items)
    return MatrixFactorization(
        users, items, metadata.model.factors or 1, metadata.model.regularization or 0
    )
