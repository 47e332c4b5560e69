"""From an upload to a task: targets, the split, and preprocessing fitted on the training rows."""

from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from trainport.card import Inputs, Label, TargetScale
from trainport.defaults.columns import input_columns
from trainport.defaults.uploads import target_classes
from trainport.manifest import Manifest
from worker.faults import JobFailure
from worker.messages import LocalDataset
from worker.tasks import arrays, images, tables
from worker.tasks.context import Context
from worker.tasks.split import split_rows
from worker.tasks.task import Feed, FeedSource, Source, Subset, Task
from worker.training.hardware import Hardware


class Reader(Protocol):
    """What the module for a kind of upload has."""

    def read_targets(self, data: LocalDataset, context: Context) -> pa.ChunkedArray: ...

    def fit(self, data: LocalDataset, rows: Tensor, context: Context) -> Inputs: ...

    def training_feed(self, data: LocalDataset, inputs: Inputs, context: Context) -> Feed: ...

    def prediction_feed(self, data: LocalDataset, inputs: Inputs, hardware: Hardware) -> Feed: ...


READERS: dict[str, Reader] = {"table": tables, "images": images, "arrays": arrays}


def load(context: Context) -> Task:
    spec, files = context.spec, context.order.files
    data = files.dataset
    assert data is not None
    reader, classes = READERS[data.manifest.kind], _classes(data.manifest, context)
    targets, labelled = _encode(reader.read_targets(data, context), classes)
    held_out = images.held_out(data) if data.manifest.images else torch.zeros_like(labelled)
    candidates = (labelled & ~held_out).nonzero().flatten()
    train_rows, validation_rows = (
        candidates[rows] for rows in split_rows(targets[candidates], spec)
    )
    if spec.dataset.validation == "held_out":
        validation_rows = held_out.nonzero().flatten()
    inputs = reader.fit(data, train_rows, context)
    scale = None if classes else _fit_scale(targets[train_rows], context)

    def source(data: LocalDataset, targets: Tensor) -> Source:
        if scale:
            targets = ((targets - scale.mean) / scale.std).float()
        return FeedSource(reader.training_feed(data, inputs, context), targets, context.hardware)

    train = Subset(source(data, targets), train_rows)
    validation = Subset(train.source, validation_rows)
    if files.validation:
        targets, labelled = _encode(reader.read_targets(files.validation, context), classes)
        validation = Subset(source(files.validation, targets), labelled.nonzero().flatten())
    card = context.card(inputs, classes, scale)
    types = {column.name: column.type for column in data.manifest.columns}
    card.columns = {name: types[name] for name in input_columns(spec.dataset)}
    if context.parent and context.parent.columns != card.columns:
        raise JobFailure(
            "invalid_model",
            f"The job of init_from had the column types {context.parent.columns}. Upload this "
            "dataset with those `types`.",
        )
    return Task(card, train, validation or None)


def _classes(manifest: Manifest, context: Context) -> list[Label] | None:
    spec = context.spec
    target = manifest.arrays.y if manifest.arrays else manifest.column(spec.dataset.target or "")
    return list((target_classes(target, spec.task) if target else manifest.classes) or []) or None


def _encode(targets: pa.ChunkedArray, classes: list[Label] | None) -> tuple[Tensor, Tensor]:
    """Each row's class index or number, and whether it has one."""
    if classes:
        known = pa.array(classes)
        targets = pc.index_in(targets.cast(known.type), known)
    values = targets.cast(pa.int64() if classes else pa.float64(), safe=False).fill_null(0)
    return torch.tensor(values.to_numpy()), torch.tensor(targets.is_valid().to_numpy())


def _fit_scale(targets: Tensor, context: Context) -> TargetScale:
    if context.parent and context.parent.task == "regression":
        return context.parent.target
    # A rating outside the scale that people rate on would be of no use.
    bounds = (targets.min().item(), targets.max().item()) if context.spec.dataset.user else None
    if context.spec.dataset.scale_target is False:
        return TargetScale(bounds=bounds)
    # Through NumPy, whose sums do not depend on the number of threads.
    values = targets.numpy()
    return TargetScale(mean=values.mean(), std=values.std() or 1, bounds=bounds)
