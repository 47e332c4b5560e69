"""Which rows train and which validate, from the seed alone."""

import torch
from torch import Tensor

from trainport.defaults.parts import validation_rows
from trainport.kinds import TASKS
from trainport.spec import ResolvedSpec
from trainport_worker.runtime.seeds import generator


def split_rows(targets: Tensor, spec: ResolvedSpec) -> tuple[Tensor, Tensor]:
    """The indices of the training and of the validation rows, each in the data's own order."""
    dataset = spec.dataset
    count = len(targets)
    held_out = torch.zeros(count, dtype=torch.bool)
    if isinstance(dataset.validation, float) and dataset.validation:
        shuffled = torch.randperm(count, generator=generator(spec.seed, "split"))
        size = validation_rows(count, dataset.validation)
        if spec.task and TASKS[spec.task].target == "class":
            held_out[_stratified(shuffled, targets, size)] = True
        else:
            held_out[shuffled[:size]] = True
    train = (~held_out).nonzero().flatten()
    if dataset.limit and dataset.limit < len(train):
        sample = torch.randperm(len(train), generator=generator(spec.seed, "limit"))
        train = train[sample[: dataset.limit].sort().values]
    return train, held_out.nonzero().flatten()


def _stratified(shuffled: Tensor, labels: Tensor, size: int) -> Tensor:
    """Evenly spaced picks from the rows sorted by class, which gives each class its share."""
    sorted_labels, order = labels[shuffled].sort(stable=True)
    candidates = shuffled[order]
    # One row of each class is kept for training, unless that leaves too few to pick from.
    spare = candidates[1:][sorted_labels[1:] == sorted_labels[:-1]]
    if len(spare) >= size:
        candidates = spare
    return candidates[(2 * torch.arange(size) + 1) * len(candidates) // (2 * size)]
