"""A user's own map-style dataset, as a data source."""

from collections.abc import Sized
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from trainport.catalogue import MODELS, TORCHVISION_MODELS
from trainport.defaults.parts import validation_rows
from trainport.kinds import TASKS, TaskName, default_task
from trainport.metadata import CustomInputs, Label
from trainport.spec import MAX_CLASSES
from trainport_worker.data.custom.dataset import CustomDataset
from trainport_worker.data.custom.rows import Nest, describe
from trainport_worker.data.dataset import Subset
from trainport_worker.data.source import Data, DataSource
from trainport_worker.data.split import split_rows
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure


class CustomSource(DataSource):
    names = ("custom",)

    def load(self) -> Data:
        spec, context = self.spec, self.context
        with context.workspace.blaming("dataset"):
            dataset = CustomDataset(_make(context, spec.dataset.args), context)
            train, validation = _split(dataset, context)
            inputs, targets = describe(dataset.sample[0]), dataset.sample[1]
            task = spec.task or _task_of(targets)
            _check_built_in_model(inputs, spec.model.name)
            classes = _classes(dataset, context) if TASKS[task].target == "class" else None
            if spec.loss.class_weights is not None:
                _check_class_weights(dataset, classes or [], context)
        return Data(
            inputs,
            train,
            validation,
            task,
            classes,
            target_size=targets[0].numel() if isinstance(targets, Tensor) else 1,
            has_fixed_shapes=not hasattr(dataset.rows, "collate_fn"),
        )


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


def _split(dataset: CustomDataset, context: Context) -> tuple[Subset, Subset]:
    asked, count = context.spec.dataset, len(dataset.rows)
    if isinstance(asked.validation, float) and validation_rows(count, asked.validation) >= count:
        message = f"dataset.validation leaves none of the {count} rows to train on. Lower it."
        raise JobFailure("user_code", message)
    # All in one class, since to stratify would take every row's target.
    train_rows, held_out = split_rows(torch.zeros(count), context.spec)
    if asked.validation_args is None:
        return Subset(dataset, train_rows), Subset(dataset, held_out)
    other = CustomDataset(_make(context, (asked.args or {}) | asked.validation_args), context)
    return Subset(dataset, train_rows), Subset(other, torch.arange(len(other.rows)))


def _task_of(targets: Nest) -> TaskName:
    is_whole = isinstance(targets, Tensor) and not targets.is_floating_point()
    return default_task("class" if is_whole else "number")


def _classes(dataset: CustomDataset, context: Context) -> list[Label] | None:
    """None leaves it to the width of the model's output."""
    spec, names = context.spec, getattr(dataset.rows, "classes", None)
    if isinstance(names, list | tuple) and len(names) == (spec.dataset.classes or len(names)):
        labels: list[Label] = [name if isinstance(name, int) else str(name) for name in names]
        if len(set(labels)) == len(labels) > 1:
            return labels
    count = spec.dataset.classes or (2 if spec.loss.name == "binary_cross_entropy" else None)
    if count is None and (spec.model.name != "custom" or spec.loss.class_weights is not None):
        count = max(2, int(dataset.targets.max()) + 1)
        if count > MAX_CLASSES:
            message = f"The targets go up to {count - 1:,}. If they are no classes, set `task`."
            raise JobFailure("user_code", message)
    return list(range(count)) if count else None


def _check_class_weights(dataset: CustomDataset, classes: list[Label], context: Context) -> None:
    weights, targets = context.spec.loss.class_weights, dataset.targets
    problem = None
    if len(targets) != len(dataset.rows):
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
        message = f"{name} takes {wanted}, and the dataset's x {found}. Change x, or the model."
        raise JobFailure("invalid_model", message)
