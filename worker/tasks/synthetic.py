"""Random rows whose targets follow a linear rule, plus noise."""

import math

import torch
from torch import Tensor

from trainport.spec import DatasetSpec, ResolvedSpec
from worker.card import ArrayInputs, Label
from worker.tasks.split import split_rows
from worker.tasks.task import ArraySource, Subset, Task, make_card
from worker.training.hardware import Hardware
from worker.training.seeds import generator


def generate(dataset: DatasetSpec) -> tuple[Tensor, Tensor]:
    """Like any other dataset it is the same for every job, so the job's seed plays no part."""
    assert dataset.samples and dataset.features and dataset.noise is not None  # noqa: PT018
    outputs = dataset.classes or 1
    rule = torch.randn(dataset.features, outputs, generator=generator(0, "rule"))
    inputs = torch.randn(dataset.samples, dataset.features, generator=generator(0, "inputs"))
    noise = torch.randn(dataset.samples, outputs, generator=generator(0, "noise"))
    scores = inputs @ (rule / math.sqrt(dataset.features)) + dataset.noise * noise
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
