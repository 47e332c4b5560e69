"""From an upload to a task: targets, the split, and preprocessing fitted on the training rows."""

from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from trainport.defaults.columns import input_columns
from trainport.defaults.uploads import target_classes
from trainport.manifest import Manifest
from trainport.metadata import Inputs, Label, ModelMetadata
from trainport_worker.data import arrays, images, tables
from trainport_worker.data.context import Context
from trainport_worker.data.source import Feed, FeedSource, Source, Subset, Task
from trainport_worker.data.split import split_rows
from trainport_worker.data.targets import fit_scale
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import LocalDataset


class Reader(Protocol):
    """What the module for a kind of upload has."""

    def read_targets(self, data: LocalDataset, context: Context) -> pa.ChunkedArray: ...

    def fit(self, data: LocalDataset, rows: Tensor, context: Context) -> Inputs: ...

    def training_feed(self, data: LocalDataset, inputs: Inputs, context: Context) -> Feed: ...

    def prediction_feed(self, data: LocalDataset, inputs: Inputs, hardware: Hardware) -> Feed: ...


READERS: dict[str, Reader] = {"table": tables, "images": images, "arrays": arrays}


def load(context: Context) -> Task:
    spec, files = context.spec, context.request.files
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
    scale = None if classes else fit_scale(targets[train_rows], context)

    def source(data: LocalDataset, targets: Tensor) -> Source:
        if scale:
            targets = ((targets - scale.mean) / scale.std).float()
        return FeedSource(reader.training_feed(data, inputs, context), targets, context.hardware)

    train = Subset(source(data, targets), train_rows)
    validation = Subset(train.source, validation_rows)
    if files.validation:
        targets, labelled = _encode(reader.read_targets(files.validation, context), classes)
        validation = Subset(source(files.validation, targets), labelled.nonzero().flatten())
    metadata = context.metadata(inputs, classes, scale)
    _describe_columns(metadata, data.manifest, context)
    return Task(metadata, train, validation or None)


def _describe_columns(metadata: ModelMetadata, manifest: Manifest, context: Context) -> None:
    columns, parent = {column.name: column for column in manifest.columns}, context.parent
    names = input_columns(context.spec.dataset)
    metadata.columns = {name: columns[name].type for name in names}
    metadata.spellings = {name: found for name in names if (found := columns[name].spelling)}
    if parent is None:
        return
    if parent.columns != metadata.columns:
        raise JobFailure(
            "invalid_model",
            f"The job of init_from had the column types {parent.columns}. Upload this dataset "
            "with those `types`.",
        )
    for name in metadata.spellings.keys() & parent.spellings.keys():
        own, theirs = metadata.spellings[name], parent.spellings[name]
        if own.has_other_unit(theirs):
            raise JobFailure(
                "invalid_model",
                f"The column {name!r} is in {own.unit!r}, and the job of init_from had it in "
                f"{theirs.unit!r}. Convert it, and upload the dataset again.",
            )
        metadata.spellings[name] = own.model_copy(update={"unit": own.unit or theirs.unit})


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
