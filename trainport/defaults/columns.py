"""Decides which of a table's columns a job learns from."""

import re

from trainport.defaults.parts import (
    COMMON_DATASET_OPTIONS,
    TARGET_OPTIONS,
    refuse_other_options,
    some,
)
from trainport.manifest import Column, Manifest
from trainport.refusal import Refusal, suggest
from trainport.resources import JobWarning
from trainport.spec import DatasetSpec

_OPTIONS = (*COMMON_DATASET_OPTIONS, *TARGET_OPTIONS)
USER_COLUMN = re.compile(r"(?i)(user|customer|member|reviewer)[\W_]?(id)?|uid")
ITEM_COLUMN = re.compile(
    r"(?i)(item|movie|product|book|song|track|anime|game)[\W_]?(id)?|isbn|asin"
)


def find_column(manifest: Manifest, field: str, name: str | None) -> Column:
    if column := manifest.column(name or ""):
        return column
    problem = f"There is no column {name!r}." if name else "Name a column here."
    advice = suggest(name or "", [column.name for column in manifest.columns])
    raise Refusal(field, f"{problem} {advice}")


def input_columns(dataset: DatasetSpec) -> list[str]:
    features = dataset.features if isinstance(dataset.features, list) else []
    return [*features, *filter(None, (dataset.text, dataset.user, dataset.item))]


def choose_columns(
    dataset: DatasetSpec, manifest: Manifest
) -> tuple[DatasetSpec, list[JobWarning]]:
    """The dataset with `features`, or `text`, or `user` and `item`; and what was left out."""
    find_column(manifest, "dataset.target", dataset.target)
    if dataset.user or dataset.item:
        refuse_other_options("dataset", dataset, [*_OPTIONS, "user", "item"], "ratings")
        _check_inputs(dataset, manifest, "user", [dataset.user])
        _check_inputs(dataset, manifest, "item", [dataset.item])
        if dataset.user == dataset.item:
            raise Refusal("dataset.item", "This is the users' column. Name the items' one.")
    elif dataset.text:
        refuse_other_options("dataset", dataset, [*_OPTIONS, "text"], "a job with `text`")
        (column,) = _check_inputs(dataset, manifest, "text", [dataset.text])
        if column.type not in ("text", "category"):
            raise Refusal("dataset.text", f"This column has the type {column.type}. Name a text.")
    elif dataset.features is not None:
        refuse_other_options("dataset", dataset, [*_OPTIONS, "features"], "a job with `features`")
        _check_features(dataset, manifest)
    else:
        refuse_other_options("dataset", dataset, [*_OPTIONS, "exclude"], "a table")
        return _infer(dataset, manifest)
    return dataset, []


def _check_inputs(
    dataset: DatasetSpec, manifest: Manifest, field: str, names: list[str] | list[str | None]
) -> list[Column]:
    if dataset.target in names:
        raise Refusal(f"dataset.{field}", f"{dataset.target!r} is the target. Leave it out here.")
    columns = [find_column(manifest, f"dataset.{field}", name) for name in names]
    # Rows to predict for may not hold lists, so such a model could never be asked.
    if lists := [column.name for column in columns if column.lists]:
        raise Refusal(
            f"dataset.{field}",
            f"{lists[0]!r} holds lists, which can only be a target. To learn from it, join each "
            "list into one text.",
        )
    return columns


def _check_features(dataset: DatasetSpec, manifest: Manifest) -> None:
    names = dataset.features
    if not isinstance(names, list) or not names or len(set(names)) < len(names):
        raise Refusal("dataset.features", "Give a list of one or more columns, each of them once.")
    for column in _check_inputs(dataset, manifest, "features", names):
        if column.type == "text":
            raise Refusal(
                "dataset.features",
                f"{column.name!r} is free text. Name it as `text`, or upload it with the type "
                "category.",
            )


def _infer(dataset: DatasetSpec, manifest: Manifest) -> tuple[DatasetSpec, list[JobWarning]]:
    excluded = {
        find_column(manifest, "dataset.exclude", name).name for name in dataset.exclude or []
    }
    columns = [c for c in manifest.columns if c.name not in excluded and c.name != dataset.target]
    group = dataset.split_by and dataset.split_by.group
    groups = [column.name for column in columns if column.name == group]
    lists = [column.name for column in columns if column.lists]
    columns = [column for column in columns if column.name != group and not column.lists]
    ids = [column.name for column in columns if column.identifier]
    empty = [column.name for column in columns if column.distinct == 0]
    useful = [column for column in columns if not column.identifier and column.distinct]
    texts = [column.name for column in useful if column.type == "text"]
    features = [column.name for column in useful if column.type != "text"]
    chosen: dict[str, object] = {"features": features}
    if not features and len(texts) == 1:
        chosen = {"text": texts.pop()}
    elif not features:
        raise Refusal(
            "dataset.features",
            "No column is left to learn from but ids and free text. Name columns in `features`, "
            "or one as `text`.",
        )
    left_out = {
        "they seem to be ids. To use one all the same, name it in dataset.features": ids,
        "they are free text. To learn from one, name it as dataset.text": texts,
        "they are empty": empty,
        "they hold lists": lists,
        "validation has only other groups. To use it, name it in dataset.features": groups,
    }
    warnings = [
        JobWarning(code="columns_left_out", message=f"Left out {some(names)}, as {reason}.")
        for reason, names in left_out.items()
        if names
    ]
    warnings += _hint_at_ratings(useful)
    return dataset.model_copy(update=chosen | {"exclude": None}), warnings


def _hint_at_ratings(columns: list[Column]) -> list[JobWarning]:
    user, item = (
        next((column.name for column in columns if pattern.fullmatch(column.name)), None)
        for pattern in (USER_COLUMN, ITEM_COLUMN)
    )
    if not (user and item):
        return []
    message = (
        f"{user!r} and {item!r} are used as plain features. If the rows are ratings, name them as "
        "dataset.user and dataset.item, which learns each one's taste."
    )
    return [JobWarning(code="may_be_ratings", message=message)]
