"""Random rows whose targets follow a linear rule, plus noise."""

import math

import torch
from torch import Tensor

from trainport.card import ArrayInputs, Label
from trainport.spec import DatasetSpec, ResolvedSpec
from worker.tasks.split import split_rows
from worker.tasks.task import ArraySource, Subset, Task, make_card
from worker.training.hardware import Hardware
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


def load(spec: ResolvedSpec, hardware: Hardware) -> Task:
    inputs, targets = generate(spec.dataset)
    source = ArraySource(inputs, targets, hardware)
    train, validation = split_rows(targets, spec)
    classes: list[Label] = list(range(spec.dataset.classes or 0))
    return Task(
        card=make_card(spec, ArrayInputs(shape=[inputs.shape[1]]), classes or None),
        train=Subset(source, train),
        validation=Subset(source, validation) if len(validation) else None,
    )
