from torch import Tensor, nn

from trainport.metadata import RatingInputs
from trainport_worker.models.model import Model
from trainport_worker.runtime.errors import JobFailure

_INITIAL_SPREAD = 0.01


class MatrixFactorization(nn.Module):
    """Row 0 of each table stays zero, so a stranger gets the mean and the other side's bias."""

    def __init__(self, users: int, items: int, factors: int) -> None:
        super().__init__()
        self.user_factors = _table(users, factors, _INITIAL_SPREAD)
        self.item_factors = _table(items, factors, _INITIAL_SPREAD)
        self.user_bias = _table(users, 1, 0)
        self.item_bias = _table(items, 1, 0)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        match = (self.user_factors(users) * self.item_factors(items)).sum(1, keepdim=True)
        ratings: Tensor = match + self.user_bias(users) + self.item_bias(items)
        return ratings


def _table(rows: int, width: int, spread: float) -> nn.Embedding:
    table = nn.Embedding(1 + rows, width, padding_idx=0)
    table.weight.detach().mul_(spread)
    return table


class MatrixFactorizationModel(Model):
    names = ("matrix_factorization",)

    def build(self) -> nn.Module:
        inputs = self.metadata.inputs
        assert isinstance(inputs, RatingInputs)
        if self.metadata.outputs != 1:
            message = f"matrix_factorization gives one number, and {self.metadata.task} needs more."
            raise JobFailure("invalid_model", f"{message} Choose another task or model.")
        factors = self.metadata.model.factors or 1
        return MatrixFactorization(len(inputs.users), len(inputs.items), factors)

    def penalty(self, *inputs: Tensor) -> Tensor:
        """For each rating, where weight decay is for each step, so it suits any data size."""
        assert isinstance(self.module, MatrixFactorization)
        users, items = self.module.user_factors(inputs[0]), self.module.item_factors(inputs[1])
        lengths: Tensor = users.square() + items.square()
        return (self.metadata.model.regularization or 0) * lengths.sum()
