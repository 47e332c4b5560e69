"""Which items each user will choose. A row is a user."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from trainport.ranking import METRIC_DEPTH
from trainport.reports import Baseline, Findings
from trainport_worker.data.dataset import Dataset, Subset
from trainport_worker.data.interactions.histories import Histories, Wanted
from trainport_worker.data.source import Data
from trainport_worker.models.item_autoencoder import EXCLUDED, ItemAutoencoderModel, excluding
from trainport_worker.models.model import Model
from trainport_worker.runtime.context import Context
from trainport_worker.tasks.task import Task

_USERS_AT_ONCE = 256


class Ranking(Task):
    """Each wanted item has a softmax of its own against the items that the user has not seen."""

    names = ("ranking",)

    def __init__(self, data: Data, context: Context) -> None:
        super().__init__(data, context)
        assert isinstance(data.train.dataset, Histories)
        self._histories = data.train.dataset
        self._baseline: Baseline | None = None

    def inspect(self, model: Model) -> None:
        assert isinstance(model, ItemAutoencoderModel)
        model.log = self._histories.whole.state()

    def loss_sum(self, outputs: tuple[Tensor, ...], targets: Wanted) -> Tensor:
        own, rivals = outputs[:2]
        return (F.softplus(rivals.unsqueeze(1) - own) * targets.weights).sum()

    def weight(self, dataset: Dataset, indices: Tensor) -> float:
        return float(dataset.targets[indices].numpy().sum())

    def summarize(self, outputs: tuple[Tensor, ...], targets: Wanted) -> Tensor:
        own, _, rivals = outputs
        return _ndcg_and_recall(own, rivals, targets)

    def metrics(self, summaries: Tensor) -> dict[str, float]:
        ndcg, recall = summaries.double().numpy().mean(0).tolist()
        return {"val_ndcg_at_10": ndcg, "val_recall_at_10": recall}

    def findings(self, validation: Subset, summaries: Tensor) -> Findings:
        self._baseline = self._baseline or Baseline(
            description="the most popular items that the user has not seen",
            metrics=self.metrics(torch.cat(list(self._by_popularity(validation)))),
        )
        return Findings(baseline=self._baseline)

    def _by_popularity(self, validation: Subset) -> Iterator[Tensor]:
        order = 1 + self._histories.likers[1:].argsort(descending=True, stable=True)
        scores = F.pad(-order.argsort().float(), (1, 0))
        for users in validation.indices.split(_USERS_AT_ONCE):
            inputs, targets = validation.dataset.load(users, training=False)
            history, _, wanted = (each.cpu() for each in inputs)
            excluded = torch.cat([history, wanted], 1)
            items = order[: METRIC_DEPTH + excluded.shape[1]].sort().values
            rivals = excluding(excluded, items, scores[items].repeat(len(users), 1))
            yield _ndcg_and_recall(scores[wanted], rivals, Wanted(*(t.cpu() for t in targets)))


def _ndcg_and_recall(own: Tensor, rivals: Tensor, targets: Wanted) -> Tensor:
    """For each user. A tie goes to the rival."""
    is_wanted = targets.weights > 0
    scores = torch.cat([rivals, own.masked_fill(~is_wanted, EXCLUDED)], 1)
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :METRIC_DEPTH]
    hits = F.pad(is_wanted.float(), (rivals.shape[1], 0)).gather(1, order)
    gains = 1 / torch.arange(2, 2 + METRIC_DEPTH, device=hits.device).log2()
    ideal = gains.cumsum(0)[targets.counts.clamp(max=METRIC_DEPTH) - 1]
    ndcg = (hits * gains[: hits.shape[1]]).sum(1) / ideal
    return torch.stack([ndcg, hits.sum(1) / targets.counts], dim=1)
