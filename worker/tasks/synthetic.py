"""Random rows whose targets follow a linear rule, plus noise."""

import math

import torch
from torch import Tensor

from trainport.card import ArrayInputs
from trainport.spec import DatasetSpec
from worker.tasks.arrays import ArrayFeed
from worker.tasks.context import Context
from worker.tasks.split import split_rows
from worker.tasks.task import FeedSource, Subset, Task
from worker.training.seeds import generator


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
    card = context.card(ArrayInputs(shape=[inputs.shape[1]]), list(classes) or None)
    return Task(card, Subset(source, train), Subset(source, validation) or None)
