from torch import Tensor, nn

from trainport.metadata import NgramInputs
from trainport_worker.models.model import Model

# With more classes than this, a weight for each class and n-gram would be too many.
_WIDEST = 64


class NgramBag(nn.Module):
    def __init__(self, vocabulary: int, outputs: int) -> None:
        super().__init__()
        width = min(outputs, _WIDEST)
        self.ngrams = nn.Embedding(1 + vocabulary, width, padding_idx=0)
        nn.init.zeros_(self.ngrams.weight)
        self.bias = nn.Parameter(self.ngrams.weight.new_zeros(width))
        self.head = nn.Identity() if width == outputs else nn.Linear(width, outputs)

    def forward(self, ids: Tensor, weights: Tensor) -> Tensor:
        outputs: Tensor = self.head((self.ngrams(ids) * weights.unsqueeze(2)).sum(1) + self.bias)
        return outputs


class NgramBagModel(Model):
    names = ("ngram_bag",)

    def build(self) -> nn.Module:
        assert isinstance(self.metadata.inputs, NgramInputs)
        return NgramBag(len(self.metadata.inputs.vocabulary), self.metadata.outputs)
