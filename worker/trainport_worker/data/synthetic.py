"""Random rows whose targets follow a linear rule, plus noise."""

import math

import torch
from torch import Tensor

from trainport.metadata import ArrayInputs
from trainport.spec import DatasetSpec
from trainport_worker.data.arrays import ArrayFeed
from trainport_worker.data.context import Context
from trainport_worker.data.source import FeedSource, Subset, Task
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


def load(context: Context) -> Task:
    spec, hardware = context.spec, context.hardware
    inputs, targets = generate(spec.dataset)
    source = FeedSource(ArrayFeed(inputs, hardware), targets, hardware)
    train, validation = split_rows(targets, spec)
    classes = range(spec.dataset.classes or 0)
    metadata = context.metadata(ArrayInputs(shape=[inputs.shape[1]]), list(classes) or None)
    return Task(metadata, Subset(source, train), Subset(source, validation) or None)
