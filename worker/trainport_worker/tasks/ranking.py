"""Which items each user will choose. A row is a user."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainport.ranking import METRIC_DEPTH
from trainport_worker.data.dataset import Dataset
from trainport_worker.data.interactions.histories import Histories, Wanted
from trainport_worker.data.source import Data
from trainport_worker.models.item_autoencoder import EXCLUDED, ItemAutoencoderModel
from trainport_worker.models.model import Model
from trainport_worker.runtime.context import Context
from trainport_worker.tasks.task import Task


class Ranking(Task):
    """Each wanted item has a softmax of its own against the items that the user has not seen."""

    names = ("ranking",)

    def __init__(self, data: Data, context: Context) -> None:
        super().__init__(data, context)
        assert isinstance(data.train.dataset, Histories)
        self._histories = data.train.dataset

    def inspect(self, model: Model) -> None:
        assert isinstance(model, ItemAutoencoderModel)
        model.log = self._histories.whole.state()

    def loss_sum(self, outputs: tuple[Tensor, ...], targets: Wanted) -> Tensor:
        own, rivals = outputs[:2]
        return (F.softplus(rivals.unsqueeze(1) - own) * targets.weights).sum()

    def weight(self, dataset: Dataset, indices: Tensor) -> float:
        return float(dataset.targets[indices].numpy().sum())

    def summarize(self, outputs: tuple[Tensor, ...], targets: Wanted) -> Tensor:
        """Each user's NDCG and recall. A tie goes to the rival."""
        own, _, rivals = outputs
        is_wanted = targets.weights > 0
        scores = torch.cat([rivals, own.masked_fill(~is_wanted, EXCLUDED)], 1)
        order = scores.argsort(dim=1, descending=True, stable=True)[:, :METRIC_DEPTH]
        hits = F.pad(is_wanted.float(), (rivals.shape[1], 0)).gather(1, order)
        gains = 1 / torch.arange(2, 2 + METRIC_DEPTH, device=hits.device).log2()
        ideal = gains.cumsum(0)[targets.counts.clamp(max=METRIC_DEPTH) - 1]
        ndcg = (hits * gains[: hits.shape[1]]).sum(1) / ideal
        return torch.stack([ndcg, hits.sum(1) / targets.counts], dim=1)

    def metrics(self, summaries: Tensor) -> dict[str, float]:
        ndcg, recall = summaries.double().numpy().mean(0).tolist()
        return {"val_ndcg_at_10": ndcg, "val_recall_at_10": recall}
