"""Runs a frozen backbone over each row once, so that the epochs cost only the head.

No checkpoint holds the features. A resumed job computes them again, in the same chunks on any
number of ranks, and so gets the same.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from trainport_worker.data.dataset import Batch, Dataset, Feed, FeedDataset, Store, Subset
from trainport_worker.data.source import Data
from trainport_worker.models.frozen import Frozen
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.strategies.strategy import Strategy
from trainport_worker.tasks.task import Task
from trainport_worker.training.evaluation import Evaluation

MAX_BYTES = 2**30


def keep_features(
    data: Data, task: Task, strategy: Strategy, evaluate: Callable[[Subset, Task], Evaluation]
) -> None:
    """Where that is possible, the data and the model go over to features. Every rank must enter."""
    # On CPU slots, each thread of dp has its own.
    replicas = [each for each in strategy.module.modules() if isinstance(each, Frozen)]
    subsets = [subset for subset in (data.train, data.validation) if subset]
    # A user's own dataset may draw anew at each call.
    is_fixed = all(isinstance(subset.dataset, FeedDataset) for subset in subsets)
    if not replicas or not is_fixed or strategy.request.spec.dataset.augment:
        return
    trained, head = {name.rpartition(".")[0] for name in strategy.trained}, replicas[0].head
    with ExitStack() as stack:
        for replica in replicas:
            stack.enter_context(replica.giving_features(trained))
        first = task.load(data.train.dataset, data.train.indices[:1], training=False)
        with torch.no_grad():
            example = strategy.module(*first.inputs)[0]
        size_bytes = example.nbytes * sum(map(len, subsets))
        if not head or size_bytes > MAX_BYTES:
            reason = f"would take {size_bytes:,} bytes" if head else "are not a vector a row"
            print(f"The frozen layers run in every epoch, as their features {reason}.")
            return
        kept = [
            (rows, evaluate(rows, _Gathering(task)).summaries.view(-1, *example.shape))
            for rows in _by_dataset(subsets)
        ]
    for rows, features in kept:
        assert isinstance(rows.dataset, FeedDataset)
        rows.dataset.replace_feed(_FeatureFeed(rows.indices, features, strategy.hardware))
    for replica in replicas:
        replica.head, replica.takes_features = head, True
    print(f"The frozen layers ran once for each row. Their features take {size_bytes:,} bytes.")


def _by_dataset(subsets: list[Subset]) -> list[Subset]:
    return [
        Subset(dataset, torch.cat([s.indices for s in subsets if s.dataset is dataset]).unique())
        for dataset in dict.fromkeys(subset.dataset for subset in subsets)
    ]


class _FeatureFeed(Feed):
    def __init__(self, sorted_rows: Tensor, features: Tensor, hardware: Hardware) -> None:
        self._rows = sorted_rows
        self._features = Store(features, hardware)

    def take(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        return (self._features.take(torch.searchsorted(self._rows, indices)),)


class _Gathering(Task):
    """An evaluation whose summary of a row is the model's whole output."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def load(self, dataset: Dataset, indices: Tensor, *, training: bool) -> Batch:
        return self._task.load(dataset, indices, training=training)

    def loss_sum(self, outputs: Tensor, targets: Any) -> Tensor:
        return outputs.new_zeros(())

    def summarize(self, outputs: Tensor, targets: Any) -> Tensor:
        return outputs.flatten(1).cpu()

    def metrics(self, summaries: Tensor) -> dict[str, float]:
        return {}
