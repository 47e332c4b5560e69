"""Completes the `dataset` of a job on an upload, from its manifest alone."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainport.defaults.columns import choose_columns, find_column, input_columns
from trainport.defaults.parts import (
    COMMON_DATASET_OPTIONS,
    Data,
    choose_validation,
    refuse_other_options,
    some,
)
from trainport.kinds import TASKS, TaskName, default_task
from trainport.manifest import Column, Manifest
from trainport.refusal import Refusal
from trainport.resources import JobWarning
from trainport.spec import MAX_CLASSES, DatasetSpec, JobSpec

MAX_INFERRED_CLASSES = 20
_FEW_SINGLE_ROWS = 4
_ROWS_PER_CODE = 3
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


def resolve_upload(spec: JobSpec, manifests: Mapping[str, Manifest]) -> Data:
    scaled = spec.dataset.scale_target
    data = _by_kind(spec.dataset.model_copy(update={"scale_target": None}), spec.task, manifests)
    if data.target == "class":
        if scaled is not None:
            raise Refusal("dataset.scale_target", "This does not apply to classes. Remove it.")
        return data
    # A loss such as Poisson's or a percentage error means something only in the target's own units.
    scaled = spec.loss.name != "custom" if scaled is None else scaled
    return replace(data, spec=data.spec.model_copy(update={"scale_target": scaled}))


def _by_kind(
    dataset: DatasetSpec, task: TaskName | None, manifests: Mapping[str, Manifest]
) -> Data:
    if dataset.name:
        raise Refusal("dataset.name", "A dataset has a name or an id. Remove one of them.")
    manifest, other = manifests[str(dataset.id)], manifests.get(str(dataset.validation))
    if other and other.kind != manifest.kind:
        raise Refusal(
            "dataset.validation",
            f"That upload is of the kind {other.kind}. Give one of the kind {manifest.kind}.",
        )
    if manifest.kind == "images":
        return _images(dataset, manifest, other)
    return (_table if manifest.kind == "table" else _arrays)(dataset, task, manifest, other)


def _table(
    dataset: DatasetSpec, task: TaskName | None, manifest: Manifest, other: Manifest | None
) -> Data:
    dataset, warnings = choose_columns(dataset, manifest)
    target = find_column(manifest, "dataset.target", dataset.target)
    kind = "text" if dataset.text else "ratings" if dataset.user else "table"
    if kind == "ratings" and task and TASKS[task].target != "number":
        raise Refusal("task", "A rating is predicted as a number. Remove `task`, or give ranking.")
    classes = target_classes(target, default_task("number") if kind == "ratings" else task)
    is_repeated = manifest.rows >= _ROWS_PER_CODE * target.distinct
    is_few = target.distinct <= MAX_INFERRED_CLASSES and is_repeated
    if task is None and classes is None and kind != "ratings" and is_few:
        message = (
            f"The target {target.name!r} is predicted as a number, though it has only "
            f"{target.distinct} different values. If they are codes, upload it with the type "
            "category, which keeps their digits. If not, set `task` to regression."
        )
        warnings.append(JobWarning(code="may_be_classes", message=message))
    other_target = None
    if other:
        for name in (target.name, *input_columns(dataset)):
            _check_same_type(find_column(manifest, "dataset", name), other)
        other_target = find_column(other, "dataset.validation", target.name)
        _check_labels(classes, other_target.values)
    for part, column in (("rows", target), ("validation rows", other_target)):
        if column and column.missing:
            message = f"{column.missing:,} {part} have no {column.name!r} and are left out."
            warnings.append(JobWarning(code="rows_without_target", message=message))
    validation = choose_validation(dataset, manifest.rows - target.missing)
    filled = dataset.model_copy(update={"validation": validation})
    return Data(filled, kind, classes, warnings=warnings)


def _arrays(
    dataset: DatasetSpec, task: TaskName | None, manifest: Manifest, other: Manifest | None
) -> Data:
    refuse_other_options("dataset", dataset, COMMON_DATASET_OPTIONS, "arrays")
    facts = manifest.arrays
    if facts is None or facts.y is None:
        raise Refusal("dataset.id", "Its y has several values for each row. Upload one with one.")
    classes, shape = target_classes(facts.y, task), facts.x_shape[1:]
    if other and other.arrays:
        if other.arrays.x_shape[1:] != shape or not other.arrays.y:
            raise Refusal(
                "dataset.validation", f"Give an upload whose rows have the shape {shape} and one y."
            )
        _check_labels(classes, other.arrays.y.values)
        if classes is None:
            target_classes(other.arrays.y, default_task("number"))
    filled = dataset.model_copy(update={"validation": choose_validation(dataset, manifest.rows)})
    if len(shape) == 3 and shape[1] == shape[2]:
        return Data(filled, "arrays", classes, image_size=shape[1], row_shape=shape)
    return Data(filled, "arrays", classes, row_shape=shape)


def _images(dataset: DatasetSpec, manifest: Manifest, other: Manifest | None) -> Data:
    options = [*COMMON_DATASET_OPTIONS, "image_size", "augment"]
    refuse_other_options("dataset", dataset, options, "images")
    facts = manifest.images
    assert facts is not None
    if other:
        _check_labels(manifest.classes, other.classes)
    rows = manifest.rows - facts.held_out_rows
    validation = choose_validation(dataset, rows, has_held_out=facts.held_out_rows > 0)
    filled = dataset.model_copy(update={"validation": validation, "augment": bool(dataset.augment)})
    cropped = [warning for warning in manifest.warnings if warning.code == "images_cropped"]
    size = min(facts.width, facts.height)
    return Data(filled, "images", manifest.classes, size, warnings=cropped)


def target_classes(target: Column, task: TaskName | None) -> Sequence[int | str] | None:
    """The classes in their order, or None if the target is to be taken as a number."""

    def refuse(problem: str) -> Refusal:
        return Refusal("dataset.target", f"The column {target.name!r} {problem}")

    if target.type == "datetime":
        raise refuse("holds times. Predict a number or a category, or upload it as one.")
    if target.distinct < 2:
        raise refuse("has fewer than two different values. Choose another target.")
    is_number = target.type == "number"
    is_few = target.whole and target.distinct <= MAX_INFERRED_CLASSES
    if TASKS[task].target == "number" if task else is_number and not is_few:
        if not is_number:
            raise refuse("is not numbers, so it cannot be a rating or a regression's target.")
        return None
    if task is None and not is_number and (doubt := _doubt_about_classes(target)):
        raise refuse(f"{doubt} If its values are classes, set `task` to classification.")
    if target.values is None:
        if is_number and not target.whole:
            raise refuse("has fractions. Use regression, or upload it with the type category.")
        raise refuse(f"has over {MAX_CLASSES:,} classes, or very long ones. Choose another target.")
    return target.values


def _doubt_about_classes(target: Column) -> str | None:
    values = [str(value) for value in target.values or ()]
    others = [value for value in values if not _NUMBER.fullmatch(value)]
    if len(values) > MAX_INFERRED_CLASSES and 0 < len(others) * 2 < len(values):
        return (
            f"mixes numbers with {some(others)}. To predict a number, correct those, or upload it "
            "with the type number, which leaves their rows out."
        )
    single = (target.counts or []).count(1)
    if single > _FEW_SINGLE_ROWS and single * 2 > len(values):
        return (
            f"has {len(values):,} values, and {single:,} of them are in only one row, which is too "
            "few to learn from. Choose another target."
        )
    return None


def _check_same_type(column: Column, other: Manifest) -> None:
    found = find_column(other, "dataset.validation", column.name)
    if found.type != column.type and {found.type, column.type} != {"category", "text"}:
        raise Refusal(
            "dataset.validation",
            f"Its column {column.name!r} has the type {found.type}, and training's has "
            f"{column.type}. Upload one of them again with `types`.",
        )
    if found.spelling and (mismatch := found.spelling.mismatch(column.spelling)):
        raise Refusal(
            "dataset.validation",
            f"Its column {column.name!r} {mismatch}. Convert it, and upload it again.",
        )


def _check_labels(classes: Sequence[int | str] | None, labels: Sequence[int | str] | None) -> None:
    if classes is None:
        return
    if labels is None:
        raise Refusal("dataset.validation", "Its targets are not classes. Give another upload.")
    known = set(classes)
    if unknown := [label for label in labels if label not in known]:
        raise Refusal(
            "dataset.validation",
            f"It has labels that training never has: {some(unknown)}. Correct them, or remove "
            "those rows.",
        )
