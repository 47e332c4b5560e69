"""Random rows whose targets follow a linear rule, plus noise."""

import math

import torch
from torch import Tensor

from trainport.metadata import ArrayInputs, Label
from trainport.spec import DatasetSpec
from trainport_worker.data.arrays import ArrayFeed
from trainport_worker.data.dataset import FeedDataset, Subset
from trainport_worker.data.source import Data, DataSource
from trainport_worker.data.split import split_rows
from trainport_worker.runtime.seeds import generator


def generate(dataset: DatasetSpec) -> tuple[Tensor, Tensor]:
    """Like any other dataset it is the same for every job, so the job's seed plays no part."""
    samples, features, outputs = dataset.samples or 0, dataset.features, dataset.classes or 1
    assert isinstance(features, int)
    rule = torch.randn(features, outputs, generator=generator(0, "rule")) / math.sqrt(features)
    inputs = torch.randn(samples, features, generator=generator(0, "inputs"))
    noise = torch.randn(samples, outputs, generator=generator(0, "noise"))
    scores = inputs @ rule + (dataset.noise or 0) * noise
    return inputs, scores.argmax(1) if dataset.classes else scores[:, 0]


class Synthetic(DataSource):
    names = ("synthetic",)

    def load(self) -> Data:
        spec, hardware = self.spec, self.context.hardware
        inputs, targets = generate(spec.dataset)
        shape = ArrayInputs(shape=[inputs.shape[1]])
        dataset = FeedDataset(ArrayFeed(inputs, shape, hardware), targets, hardware)
        train, validation = (Subset(dataset, rows) for rows in split_rows(targets, spec))
        classes: list[Label] = list(range(spec.dataset.classes or 0))
        return Data(shape, train, validation, str(spec.task), classes or None)
