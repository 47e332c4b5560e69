"""What all uploads share: targets, the split, and preprocessing fitted on the training rows."""

from abc import abstractmethod

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from trainport.defaults.parts import some
from trainport.defaults.targets import target_classes
from trainport.kinds import TASKS
from trainport.labels import all_labels
from trainport.metadata import Inputs, Label, ModelMetadata
from trainport.spec import MAX_CLASSES
from trainport_worker.data.dataset import Feed, FeedDataset, Subset
from trainport_worker.data.labels import encode_labels, find_labels
from trainport_worker.data.source import Data, DataSource
from trainport_worker.data.split import split_keys, split_rows
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import LocalDataset
from trainport_worker.runtime.once import made_once

# The search for twins reads every row once more.
_MAX_ROWS_FOR_TWINS = 5_000_000
_MAX_BYTES_FOR_TWINS = 2**30
_TWIN_SHARE_WORTH_A_WARNING = 0.02
# Among a handful of possible rows, twins are no accident of copying.
_FEW_DISTINCT_ROWS = 10


class Upload(DataSource):
    @abstractmethod
    def read_targets(self, upload: LocalDataset) -> pa.ChunkedArray: ...

    @abstractmethod
    def fit(self, upload: LocalDataset, rows: Tensor) -> Inputs:
        """The preprocessing for these training rows."""

    @abstractmethod
    def training_feed(self, upload: LocalDataset, inputs: Inputs) -> Feed: ...

    @staticmethod
    @abstractmethod
    def prediction_feed(upload: LocalDataset, inputs: Inputs, hardware: Hardware) -> Feed: ...

    @abstractmethod
    def hash_rows(self, upload: LocalDataset) -> np.ndarray:
        """An int64 for each row, which rows with the same inputs share."""

    def held_out(self, upload: LocalDataset) -> Tensor:
        """For each row, whether the upload itself sets it aside for validation."""
        return torch.zeros(upload.manifest.rows, dtype=torch.bool)

    def size_bytes(self, upload: LocalDataset) -> int:
        return upload.manifest.size_bytes

    def load(self) -> Data:
        files, hardware = self.context.request.files, self.context.hardware
        upload, other = files.dataset, files.validation
        assert upload is not None
        assert self.spec.task is not None
        classes = self._classes(upload)
        targets, labelled = self._encoded_targets(upload, classes)
        held_out = self.held_out(upload)
        candidates = (labelled & ~held_out).nonzero().flatten()
        keys = split_keys(upload, self.spec)
        sides = split_rows(
            targets[candidates], self.spec, keys if keys is None else keys[candidates]
        )
        train_rows, validation_rows = (candidates[rows] for rows in sides)
        if self.spec.dataset.validation == "held_out":
            validation_rows = (labelled & held_out).nonzero().flatten()
        inputs = self.fit(upload, train_rows)
        dataset = FeedDataset(self.training_feed(upload, inputs), targets, hardware)
        train, validation = Subset(dataset, train_rows), Subset(dataset, validation_rows)
        if other:
            targets, labelled = self._encoded_targets(other, classes)
            dataset = FeedDataset(self.training_feed(other, inputs), targets, hardware)
            validation = Subset(dataset, labelled.nonzero().flatten())
        if validation and not files.checkpoint:
            made_once(
                self.context.request.scratch_dir / "twins",
                lambda _: self._warn_of_twins(upload, train, other or upload, validation),
            )
        return Data(inputs, train, validation, self.spec.task, classes)

    def evaluation(self, trained: ModelMetadata) -> Data:
        upload, hardware = self.context.request.files.dataset, self.context.hardware
        assert upload is not None
        if trained.classes:
            trained.classes = [*trained.classes, *self._unseen(upload, trained.classes)]
        names: list[Label] | None = trained.classes and [str(each) for each in trained.classes]
        targets, labelled = self._encoded_targets(upload, names)
        if missing := int((~labelled).sum()):
            message = f"{missing:,} rows have no target and are left out."
            self.context.warn("rows_without_target", message)
        feed = self.prediction_feed(upload, trained.inputs, hardware)
        rows = Subset(FeedDataset(feed, targets, hardware), labelled.nonzero().flatten())
        return Data(trained.inputs, rows, rows, trained.task, trained.classes, trained=trained)

    def _unseen(self, upload: LocalDataset, classes: list[Label]) -> list[Label]:
        cells = self.read_targets(upload).unique().drop_null().cast(pa.large_string()).to_pylist()
        separator, known = self.spec.dataset.label_separator, set(map(str, classes))
        labels = all_labels(cells, separator) if self._has_several_labels else sorted(cells)
        unseen: list[Label] = [label for label in labels if str(label) not in known]
        if unseen and (len(unseen) == len(labels) or len(unseen) > MAX_CLASSES):
            raise JobFailure(
                "invalid_data",
                f"It has the labels {some(unseen)}, and the model knows {some(classes)}. Spell "
                "them as in training.",
            )
        if unseen:
            self.context.warn(
                "unseen_labels",
                f"Training never had {some(unseen)}, so the model cannot predict them, and they "
                "count as mistakes. If they are misspelt, correct them.",
            )
        return unseen

    @property
    def _has_several_labels(self) -> bool:
        return TASKS[str(self.spec.task)].target == "labels"

    def _encoded_targets(
        self, upload: LocalDataset, classes: list[Label] | None
    ) -> tuple[Tensor, Tensor]:
        """Each row's target, and whether it has one."""
        cells = self.read_targets(upload)
        if classes and self._has_several_labels:
            labels = encode_labels(cells, classes, self.spec.dataset.label_separator)
            return labels, torch.ones(len(cells), dtype=torch.bool)
        return _encode(cells, classes)

    def _classes(self, upload: LocalDataset) -> list[Label] | None:
        if self._has_several_labels:
            return find_labels(self.read_targets(upload), self.spec.dataset.label_separator)
        manifest, name = upload.manifest, self.spec.dataset.target or ""
        target = manifest.arrays.y if manifest.arrays else manifest.column(name)
        classes = target_classes(target, self.spec.task) if target else manifest.classes
        return list(classes) if classes else None

    def _warn_of_twins(
        self, upload: LocalDataset, train: Subset, other: LocalDataset, validation: Subset
    ) -> None:
        if any(
            each.manifest.rows > _MAX_ROWS_FOR_TWINS or self.size_bytes(each) > _MAX_BYTES_FOR_TWINS
            for each in (upload, other)
        ):
            return
        hashes = self.hash_rows(upload)
        others = hashes if other is upload else self.hash_rows(other)
        warn_of_twins(_with_targets(hashes, train), _with_targets(others, validation), self.context)


def warn_of_twins(train: np.ndarray, validation: np.ndarray, context: Context) -> None:
    """From a hash of each row."""
    seen = pc.unique(pa.array(train))
    twins = pc.sum(pc.is_in(pa.array(validation), seen)).as_py()
    if twins >= _TWIN_SHARE_WORTH_A_WARNING * len(validation) and len(seen) > _FEW_DISTINCT_ROWS:
        context.warn(
            "duplicate_rows",
            f"{twins:,} of the {len(validation):,} validation rows have a twin in training, with "
            "the same inputs and target, so the scores may reward memory. Upload the data without "
            "repeats; or split it yourself, with all copies of a row on one side, and give the "
            "second upload as dataset.validation.",
        )


def mix(hashes: np.ndarray, more: np.ndarray) -> np.ndarray:
    """One hash from two, which depends on their order. The product is meant to overflow."""
    mixed: np.ndarray = (hashes ^ (hashes >> 29)) * 0x5851F42D4C957F2D + more
    return mixed


def _with_targets(hashes: np.ndarray, subset: Subset) -> np.ndarray:
    targets = subset.dataset.targets[subset.indices].numpy()
    if targets.ndim > 1:
        targets = np.fromiter((hash(labels.tobytes()) for labels in targets), np.int64)
    return mix(hashes[subset.indices.numpy()], targets.view(np.int64))


def _encode(targets: pa.ChunkedArray, classes: list[Label] | None) -> tuple[Tensor, Tensor]:
    """Each row's class index or number, and whether it has one."""
    if classes:
        known = pa.array(classes)
        targets = pc.index_in(targets.cast(known.type), known)
    values = targets.cast(pa.int64() if classes else pa.float64(), safe=False).fill_null(0)
    return torch.tensor(values.to_numpy()), torch.tensor(targets.is_valid().to_numpy())
