"""A user's own map-style dataset."""

import time
from collections.abc import Sized
from functools import cached_property
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from trainport.catalogue import MODELS, TORCHVISION_MODELS
from trainport.defaults.parts import validation_rows
from trainport.metadata import CustomInputs, Label
from trainport.spec import MAX_CLASSES, TaskName
from trainport_worker.data.context import Context
from trainport_worker.data.custom.reading import LoaderProcesses, RowReader
from trainport_worker.data.custom.rows import Nest, as_pair, describe, each, stack, tensors_of
from trainport_worker.data.source import Source, Subset, Task
from trainport_worker.data.split import split_rows
from trainport_worker.runtime.errors import JobFailure

_SAMPLE_ROWS = 4
_ROWS_AT_ONCE = 256
_SLOW_ROW_SECONDS = 0.0005
_MAX_LOADERS = 8
_VALIDATION_EPOCH = 0


class CustomSource(Source):
    reads_ahead = True

    def __init__(self, dataset: Any, context: Context) -> None:
        self.dataset = dataset
        self._context = context
        self._reader = RowReader(dataset, context.spec.seed)

    def load(self, indices: Tensor, *, training: bool) -> tuple[tuple[Tensor, ...], Any]:
        inputs, targets = self.batch(indices, self.epoch if training else _VALIDATION_EPOCH)
        upload = self._context.hardware.upload
        if isinstance(inputs, dict):
            inputs = tuple(inputs[name] for name in self._input_names)
        return tensors_of(each(upload, inputs)), each(upload, targets)

    def expect(self, indices: Tensor) -> None:
        self._reader.begin(self.epoch, indices.tolist())

    def batch(self, indices: Tensor, epoch: int) -> tuple[Nest, Nest]:
        """On the CPU. The piece's own generator goes on as if no row had drawn from it."""
        state = torch.default_generator.get_state()
        rows = self._reader.read(epoch, indices.tolist())
        torch.default_generator.set_state(state)
        if collate := getattr(self.dataset, "collate_fn", None):
            inputs, targets = as_pair(collate(rows))
        else:
            xs, ys = zip(*map(as_pair, rows), strict=True)
            inputs, targets = stack(xs, "x"), stack(ys, "y")
        is_custom = self._context.spec.model.name == "custom"
        return inputs if is_custom else each(Tensor.float, inputs), targets

    @cached_property
    def sample(self) -> tuple[Nest, Nest]:
        return self.batch(torch.arange(min(len(self.dataset), _SAMPLE_ROWS)), _VALIDATION_EPOCH)

    @cached_property
    def targets(self) -> Tensor:
        """This reads every row, so it is asked for only where there is no other way."""
        everything = torch.arange(len(self.dataset)).split(_ROWS_AT_ONCE)
        found = [tensors_of(self.batch(rows, _VALIDATION_EPOCH)[1])[0] for rows in everything]
        return torch.cat([targets.flatten() for targets in found]).long()

    def speed_up_if_slow(self) -> None:
        """Loader processes change no result, so a clock may decide on them."""
        rows = list(range(min(len(self.dataset), _SAMPLE_ROWS)))
        began = time.perf_counter()
        self._reader.read(_VALIDATION_EPOCH, rows)
        if time.perf_counter() - began > len(rows) * _SLOW_ROW_SECONDS:
            count = min(self._context.request.threads, _MAX_LOADERS)
            self._reader = LoaderProcesses(self.dataset, self._context.spec.seed, count)

    @cached_property
    def _input_names(self) -> list[str]:
        return [tensor.name for tensor in describe(self.sample[0]).tensors]


def load(context: Context) -> Task:
    spec = context.spec
    with context.workspace.blaming("dataset"):
        source = CustomSource(_make(context, spec.dataset.args), context)
        train, validation = _split(source, context)
        inputs, task = describe(source.sample[0]), spec.task or _task_of(source.sample[1])
        _check_built_in_model(inputs, spec.model.name)
        source.speed_up_if_slow()
        classes = _classes(source, context) if task == "classification" else None
        if spec.loss.class_weights is not None:
            _check_class_weights(source, classes or [], context)
    metadata = context.metadata(inputs, classes, task=task)
    targets = source.sample[1]
    if task == "regression" and isinstance(targets, Tensor):
        metadata.outputs = targets[0].numel()
    return Task(metadata, train, validation or None)


def _make(context: Context, args: dict[str, Any] | None) -> Any:
    workspace, started = context.workspace, context.request.scratch_dir / "dataset-made"

    def make() -> Any:
        # Like any other dataset it is the same for every job, so the job's seed plays no part.
        context.seed_everything(0)
        maker = workspace.find("dataset", context.spec.dataset, _is_map_style)
        context.seed_everything(0)
        return workspace.call("dataset", maker, args)

    dataset = None
    # One rank goes first, in case the dataset downloads or prepares files.
    with FileLock(started.with_suffix(".lock")):
        if not started.exists():
            dataset = make()
            started.touch()
    dataset = make() if dataset is None else dataset
    if not _is_map_style(type(dataset)):
        raise JobFailure(
            "user_code",
            f"A {type(dataset).__name__} is not a map-style dataset. Give it __len__ and "
            "__getitem__, by which rows are shuffled, dealt to the ranks and found after a resume.",
        )
    if not len(dataset):
        raise JobFailure("user_code", "The dataset has no rows. Check the paths in dataset.args.")
    return dataset


def _is_map_style(kind: type) -> bool:
    is_iterable = issubclass(kind, torch.utils.data.IterableDataset)
    return issubclass(kind, Sized) and hasattr(kind, "__getitem__") and not is_iterable


def _split(source: CustomSource, context: Context) -> tuple[Subset, Subset]:
    dataset, count = context.spec.dataset, len(source.dataset)
    if (
        isinstance(dataset.validation, float)
        and validation_rows(count, dataset.validation) >= count
    ):
        message = f"dataset.validation leaves none of the {count} rows to train on. Lower it."
        raise JobFailure("user_code", message)
    # All in one class, since to stratify would take every row's target.
    train_rows, held_out = split_rows(torch.zeros(count), context.spec)
    if dataset.validation_args is None:
        return Subset(source, train_rows), Subset(source, held_out)
    other = CustomSource(_make(context, (dataset.args or {}) | dataset.validation_args), context)
    other.speed_up_if_slow()
    return Subset(source, train_rows), Subset(other, torch.arange(len(other.dataset)))


def _task_of(targets: Nest) -> TaskName:
    is_whole = isinstance(targets, Tensor) and not targets.is_floating_point()
    return "classification" if is_whole else "regression"


def _classes(source: CustomSource, context: Context) -> list[Label] | None:
    """None leaves it to the width of the model's output."""
    spec, names = context.spec, getattr(source.dataset, "classes", None)
    if isinstance(names, list | tuple) and len(names) == (spec.dataset.classes or len(names)):
        labels: list[Label] = [name if isinstance(name, int) else str(name) for name in names]
        if len(set(labels)) == len(labels) > 1:
            return labels
    count = spec.dataset.classes or (2 if spec.loss.name == "binary_cross_entropy" else None)
    if count is None and (spec.model.name != "custom" or spec.loss.class_weights is not None):
        count = max(2, int(source.targets.max()) + 1)
        if count > MAX_CLASSES:
            message = f"The targets go up to {count - 1:,}. If they are no classes, set `task`."
            raise JobFailure("user_code", message)
    return list(range(count)) if count else None


def _check_class_weights(source: CustomSource, classes: list[Label], context: Context) -> None:
    weights, targets = context.spec.loss.class_weights, source.targets
    problem = None
    if len(targets) != len(source.dataset):
        problem = "need one class for each row. Weigh these targets in a custom loss"
    elif isinstance(weights, list) and len(weights) != len(classes):
        problem = f"has {len(weights)} weights for {len(classes)} classes. Set dataset.classes"
    elif isinstance(weights, dict) and (unknown := weights.keys() - map(str, classes)):
        problem = f"names the class {min(unknown)!r}, which the dataset lacks. Remove it"
    if problem:
        raise JobFailure("invalid_model", f"loss.class_weights {problem}.")


def _check_built_in_model(inputs: CustomInputs, name: str) -> None:
    if name == "custom":
        return
    shape, wanted = tuple(inputs.shape), None
    if inputs.form != "tensor" or not shape:
        wanted = "one tensor with at least one axis"
    elif MODELS[name].min_image_size and not (len(shape) == 3 and shape[1] == shape[2]):
        wanted = "square images of the shape (channels, size, size)"
    elif name in TORCHVISION_MODELS and shape[0] != 3:
        wanted = "images with 3 channels"
    if wanted:
        found = f"has the shape {shape}" if inputs.form == "tensor" else f"is a {inputs.form}"
        message = f"{name} takes {wanted}, and the dataset's x {found}. Mend x, or the model."
        raise JobFailure("invalid_model", message)
