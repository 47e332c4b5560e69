"""Which rows train and which validate: by time, by group, or from the seed alone."""

import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import Tensor

from trainport.defaults.parts import validation_rows
from trainport.kinds import TASKS
from trainport.manifest import TABLE_FILE
from trainport.spec import ResolvedSpec
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import LocalDataset
from trainport_worker.runtime.seeds import generator


def split_keys(upload: LocalDataset, spec: ResolvedSpec) -> Tensor | None:
    """With `split_by`, each row's rank in that column, which equal cells share. NaN for none."""
    if spec.dataset.split_by is None:
        return None
    with pq.ParquetFile(upload.files[TABLE_FILE]) as file:
        cells = file.read([spec.dataset.split_by.column]).column(0).combine_chunks()
    ranks = torch.tensor(pc.rank(cells, tiebreaker="dense").to_numpy().astype(float))
    return ranks.masked_fill(torch.tensor(cells.is_null().to_numpy(False)), torch.nan)


def split_rows(
    targets: Tensor, spec: ResolvedSpec, keys: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The indices of the training and of the validation rows, each in the data's own order."""
    dataset = spec.dataset
    count = len(targets)
    held_out = torch.zeros(count, dtype=torch.bool)
    usable = ~held_out if keys is None else ~keys.isnan()
    if keys is not None:
        held_out[usable] = _by_keys(keys[usable], spec)
    elif isinstance(dataset.validation, float) and dataset.validation:
        shuffled = torch.randperm(count, generator=generator(spec.seed, "split"))
        size = validation_rows(count, dataset.validation)
        if spec.task and TASKS[spec.task].target == "class":
            held_out[_stratified(shuffled, targets, size)] = True
        else:
            held_out[shuffled[:size]] = True
    train = (usable & ~held_out).nonzero().flatten()
    if dataset.limit and dataset.limit < len(train):
        sample = torch.randperm(len(train), generator=generator(spec.seed, "limit"))
        train = train[sample[: dataset.limit].sort().values]
    return train, held_out.nonzero().flatten()


def _by_keys(keys: Tensor, spec: ResolvedSpec) -> Tensor:
    """Whole times from the latest on, or whole groups, up to the nearest to the fraction."""
    split, fraction = spec.dataset.split_by, spec.dataset.validation
    assert split is not None
    assert isinstance(fraction, float)
    _, owners, counts = keys.unique(return_inverse=True, return_counts=True)
    if len(counts) < 2:
        raise JobFailure(
            "invalid_data",
            f"The rows that can be used have fewer than two values of {split.column!r}, so one "
            "side would be empty. Name another column in dataset.split_by.",
        )
    size = validation_rows(len(keys), fraction)
    if split.time:
        order = torch.arange(len(counts)).flip(0)
    else:
        order = torch.randperm(len(counts), generator=generator(spec.seed, "split"))
        # Groups that are larger than the whole share come last, the smallest of them first.
        order = order[counts[order].clamp(min=size).argsort(stable=True)]
    taken = int((counts[order].cumsum(0)[:-1] - size).abs().argmin()) + 1
    return torch.isin(owners, order[:taken])


def _stratified(shuffled: Tensor, labels: Tensor, size: int) -> Tensor:
    """Evenly spaced picks from the rows sorted by class, which gives each class its share."""
    sorted_labels, order = labels[shuffled].sort(stable=True)
    candidates = shuffled[order]
    # One row of each class is kept for training, unless that leaves too few to pick from.
    spare = candidates[1:][sorted_labels[1:] == sorted_labels[:-1]]
    if len(spare) >= size:
        candidates = spare
    return candidates[(2 * torch.arange(size) + 1) * len(candidates) // (2 * size)]
