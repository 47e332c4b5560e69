"""Decides what an upload's target column is: classes, several labels a row, or a number."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from trainport.defaults.columns import find_column
from trainport.defaults.parts import some
from trainport.kinds import TASKS, Target, TaskName
from trainport.labels import (
    SEPARATORS,
    all_labels,
    example_of_several,
    labels_in,
    near_twins,
    separators_in,
)
from trainport.manifest import Column, Manifest, are_alike
from trainport.refusal import Refusal
from trainport.resources import JobWarning
from trainport.spec import MAX_CLASSES, DatasetSpec

MAX_INFERRED_CLASSES = 20
_FEW_SINGLE_ROWS = 4
_ROWS_PER_CODE = 3
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


@dataclass(frozen=True)
class ResolvedTarget:
    dataset: DatasetSpec
    kind: Target
    classes: Sequence[int | str] | None
    """None for a number, and for labels that only a worker can count."""
    rows: int
    """Those that have a target."""
    warnings: list[JobWarning]


def resolve_target(
    dataset: DatasetSpec, task: TaskName | None, manifest: Manifest, other: Manifest | None
) -> ResolvedTarget:
    """`other` is the upload that validates."""
    target = find_column(manifest, "dataset.target", dataset.target)
    other_target = find_column(other, "dataset.validation", target.name) if other else None
    if TASKS[task].target == "labels" if task else target.lists or dataset.label_separator:
        return _several_labels(dataset, target, other_target, manifest.rows)
    if dataset.label_separator:
        raise Refusal("dataset.label_separator", "This is for the task multilabel. Remove it.")
    if target.lists:
        raise Refusal("task", f"The column {target.name!r} holds lists. Set this to multilabel.")
    classes = target_classes(target, task)
    warnings = _doubts(target, classes, manifest.rows) if task is None else []
    if other and other_target:
        check_same_type(target, other)
        check_labels(classes, other_target.values)
    for part, column in (("rows", target), ("validation rows", other_target)):
        if column and column.missing:
            message = f"{column.missing:,} {part} have no {column.name!r} and are left out."
            warnings.append(JobWarning(code="rows_without_target", message=message))
    kind: Target = "number" if classes is None else "class"
    return ResolvedTarget(dataset, kind, classes, manifest.rows - target.missing, warnings)


def _doubts(target: Column, classes: Sequence[int | str] | None, rows: int) -> list[JobWarning]:
    if classes and (advice := _advice_on_several(target)):
        message = (
            f"Each of the {len(classes):,} different cells of {target.name!r} is taken as one "
            f"class. {advice} If not, set it to classification."
        )
        return [JobWarning(code="may_be_multilabel", message=message)]
    if classes is None and target.distinct <= min(MAX_INFERRED_CLASSES, rows / _ROWS_PER_CODE):
        message = (
            f"The target {target.name!r} is predicted as a number, though it has only "
            f"{target.distinct} different values. If they are codes, upload it with the type "
            "category, which keeps their digits. If not, set `task` to regression."
        )
        return [JobWarning(code="may_be_classes", message=message)]
    return []


def _advice_on_several(target: Column) -> str | None:
    example = example_of_several([str(value) for value in target.values or ()])
    return example and f"If {example!r:.80} is several labels, set `task` to multilabel."


def _several_labels(
    dataset: DatasetSpec, target: Column, other: Column | None, rows: int
) -> ResolvedTarget:
    check_holds_labels(target, "dataset.target")
    separator = dataset.label_separator or (None if target.lists else _separator_of(target))
    dataset = dataset.model_copy(update={"label_separator": separator})
    if other:
        check_holds_labels(other, "dataset.validation")
    if target.values is None:
        return ResolvedTarget(dataset, "labels", None, rows, [])
    labels, warnings = all_labels(target.values, separator), []
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise Refusal(
            "dataset.target",
            f"The column {target.name!r} has {len(labels):,} labels, and may have from 2 to "
            f"{MAX_CLASSES:,}. Check dataset.label_separator, or choose another target.",
        )
    if other and other.values:
        check_labels([*map(str, labels)], [*map(str, all_labels(other.values, separator))])
    if all(len(labels_in(str(cell), separator)) <= 1 for cell in target.values):
        message = (
            f"No cell of {target.name!r} has more than one label. If something other than "
            f"{separator or SEPARATORS[0]!r} stands between them, give it as "
            "dataset.label_separator."
        )
        warnings.append(JobWarning(code="one_label_a_row", message=message))
    if twins := list(near_twins(labels)):
        message = (
            f"These labels differ only in case, width or a full stop, and are kept apart: "
            f"{some(twins)}. If they mean the same, spell them alike."
        )
        warnings.append(JobWarning(code="similar_categories", message=message))
    return ResolvedTarget(dataset, "labels", labels, rows, warnings)


def check_holds_labels(column: Column, field: str) -> None:
    if column.type == "datetime" or (column.type == "number" and not column.whole):
        raise Refusal(
            field,
            f"The column {column.name!r} was read as a {column.type}, as 1,2 or 1|2|3 may be. "
            "Upload it with the type category.",
        )


def _separator_of(target: Column) -> str:
    found = separators_in([str(value) for value in target.values or ()])
    if target.values is None or len(found) > 1:
        problem = " and ".join(map(repr, found)) or "too many different cells to tell it from"
        raise Refusal(
            "dataset.label_separator",
            f"The column {target.name!r} has {problem}. Give what stands between its labels.",
        )
    return (found or SEPARATORS)[0]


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
        advice = "If its values are classes, set `task` to classification."
        raise refuse(f"{doubt} {_advice_on_several(target) or advice}")
    if target.values is None:
        if is_number and not target.whole:
            raise refuse("has fractions. Use regression, or upload it with the type category.")
        raise refuse(
            f"has over {MAX_CLASSES:,} classes, or very long ones. Choose another target; or if a "
            "cell has several labels, set `task` to multilabel and give dataset.label_separator."
        )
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


def check_same_type(column: Column, other: Manifest) -> None:
    found = find_column(other, "dataset.validation", column.name)
    if not are_alike(found.type, column.type):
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


def check_labels(classes: Sequence[int | str] | None, labels: Sequence[int | str] | None) -> None:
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
