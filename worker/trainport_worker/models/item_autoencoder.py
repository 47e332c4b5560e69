"""Scores every item from a user's other items. It has no weights for users."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainport.metadata import InteractionInputs
from trainport.ranking import LOG_PREFIX, METRIC_DEPTH
from trainport_worker.models.model import Model

EXCLUDED = -1e9
"""Added to the score of an item that is not to be ranked."""
_INITIAL_SPREAD = 0.01
_TASTE_LENGTH = 4
# So that memory does not follow rows times items.
_SCORES_AT_ONCE = 2**23
_WANTED_AT_ONCE = 128

Block = tuple[Tensor, Tensor]
"""Some items, and each row's scores for them."""


class ItemAutoencoder(nn.Module):
    """Items count from 1, and 0 is padding."""

    def __init__(self, items: int, factors: int) -> None:
        super().__init__()
        self.encoder = nn.Embedding(1 + items, factors, padding_idx=0)
        self.decoder = nn.Embedding(1 + items, factors, padding_idx=0)
        self.bias = nn.Embedding(1 + items, 1, padding_idx=0)
        self.encoder.weight.detach().mul_(_INITIAL_SPREAD)
        self.decoder.weight.detach().mul_(_INITIAL_SPREAD)
        nn.init.zeros_(self.bias.weight)

    def forward(
        self, history: Tensor, strengths: Tensor, wanted: Tensor | None = None, *sample: Tensor
    ) -> Tensor | tuple[Tensor, ...]:
        """The scores of all items, or with `wanted` only what the loss and the metrics need.

        That is the wanted items' scores, the log-sum-exp of their rivals', and in evaluation the
        best rivals' scores. Rivals are the items that are neither wanted nor in the history: all
        of them, or a `sample` of ids with corrections to their scores, the same in every row.
        """
        tastes = self.tastes(history, strengths)
        if wanted is None:
            return F.linear(tastes, self.decoder.weight, self.bias.weight[:, 0])
        own = torch.cat([self.score(tastes, part) for part in wanted.split(_WANTED_AT_ONCE, 1)], 1)
        excluded, totals, best = torch.cat([history, wanted], 1), [], []
        for _, scores in self.blocks(tastes, excluded, *(each[0] for each in sample)):
            totals.append(scores.logsumexp(1))
            if not self.training:
                best.append(scores.topk(min(METRIC_DEPTH, scores.shape[1])).values)
        total = torch.stack(totals).logsumexp(0)
        return (own, total) if self.training else (own, total, torch.cat(best, 1))

    def tastes(self, history: Tensor, strengths: Tensor) -> Tensor:
        """Of one length, so that half a history in training looks like a whole one later."""
        if torch.compiler.is_exporting():  # ONNX would loop over the rows.
            sums = (self.encoder(history) * strengths.unsqueeze(2)).sum(1)
        else:
            table = self.encoder.weight
            sums = F.embedding_bag(history, table, mode="sum", per_sample_weights=strengths)
        return _TASTE_LENGTH * F.normalize(sums)

    def score(self, tastes: Tensor, items: Tensor) -> Tensor:
        """For a few items in each row."""
        scores: Tensor = self.decoder(items) @ tastes.unsqueeze(2) + self.bias(items)
        return scores.squeeze(2).float()

    def blocks(self, tastes: Tensor, excluded: Tensor, *sample: Tensor) -> Iterator[Block]:
        if not sample:
            return score_all(tastes, self.decoder.weight, self.bias.weight[:, 0], excluded)
        items, corrections = sample
        scores = F.linear(tastes, self.decoder(items), self.bias(items)[:, 0] + corrections)
        return iter([(items, excluding(excluded, items, scores))])


def score_all(queries: Tensor, table: Tensor, bias: Tensor, excluded: Tensor) -> Iterator[Block]:
    # A backward pass keeps all blocks anyway, and each would bring a whole table of gradients.
    size = len(table) if torch.is_grad_enabled() else max(1, _SCORES_AT_ONCE // len(queries))
    for start in range(1, len(table), size):
        stop = min(start + size, len(table))
        items = torch.arange(start, stop, device=table.device)
        scores = F.linear(queries, table[start:stop], bias[start:stop])
        yield items, excluding(excluded, items, scores)


def best_of(blocks: Iterable[Block], count: int) -> tuple[Tensor, Tensor]:
    """Each row's best items and their scores, in order."""
    items: list[Tensor] = []
    scores: list[Tensor] = []
    for block_items, block_scores in blocks:
        top = block_scores.topk(min(count, len(block_items)))
        items.append(block_items[top.indices])
        scores.append(top.values)
    merged = torch.cat(scores, 1)
    top = merged.topk(min(count, merged.shape[1]))
    return torch.cat(items, 1).gather(1, top.indices), top.values


def excluding(excluded: Tensor, sorted_items: Tensor, scores: Tensor) -> Tensor:
    places = torch.searchsorted(sorted_items, excluded).clamp(max=len(sorted_items) - 1)
    return scores.float().scatter_add_(1, places, (sorted_items[places] == excluded) * EXCLUDED)


class ItemAutoencoderModel(Model):
    """Its saved state has the users' histories too, without which it could answer for nobody."""

    names = ("item_autoencoder",)
    module: ItemAutoencoder

    def build(self) -> nn.Module:
        assert isinstance(self.metadata.inputs, InteractionInputs)
        self.log: dict[str, Tensor] = {}
        """Not buffers, which strategies would copy from device to device."""
        return ItemAutoencoder(len(self.metadata.inputs.items), self.metadata.model.factors or 1)

    def decays(self, name: str) -> bool:
        return name != "bias.weight"

    def saved_state(self) -> dict[str, Tensor]:
        return self.module.state_dict() | self.log

    def load_saved_state(self, state: dict[str, Tensor]) -> None:
        weights = self.learnt_part(state)
        self.log = self.log or {name: state[name] for name in state.keys() - weights.keys()}
        self.module.load_state_dict(weights)

    def learnt_part(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: each for name, each in state.items() if not name.startswith(LOG_PREFIX)}
