"""Completes a job that ranks items for users, from the manifest of its log."""

import math
from collections.abc import Mapping
from typing import Any

from trainport.catalogue import DEFAULT_MODELS, MODELS
from trainport.defaults.columns import find_column
from trainport.defaults.parts import (
    COMMON_DATASET_OPTIONS,
    Data,
    choose_validation,
    refuse_other_options,
)
from trainport.defaults.splits import check_split
from trainport.defaults.targets import check_same_type
from trainport.manifest import MAX_COUNTED_VALUES, Column, Manifest
from trainport.refusal import Refusal
from trainport.resources import JobWarning
from trainport.spec import DatasetSpec, JobSpec

_OPTIONS = (*COMMON_DATASET_OPTIONS, "user", "item", "target", "min_target", "split_by")
_USUAL_ROWS_PER_USER = 20
_STEPS_PER_EPOCH = 10
_BATCH_SIZES = 8, 1024
_STEPS = 400
_FEWEST_EPOCHS = 10


def ranks_items(spec: JobSpec) -> bool:
    dataset = spec.dataset
    if spec.task:
        return spec.task == "ranking"
    if (spec.model and spec.model.name == DEFAULT_MODELS["interactions"]) or (
        spec.loss.name == "softmax"
    ):
        return True
    has_no_rating = not dataset.target or dataset.min_target is not None
    return bool(dataset.user or dataset.item) and has_no_rating


def resolve_ranking(dataset: DatasetSpec, manifests: Mapping[str, Manifest]) -> Data:
    manifest, other = manifests.get(str(dataset.id)), manifests.get(str(dataset.validation))
    if manifest is None or manifest.kind != "table" or dataset.name:
        raise Refusal(
            "dataset", "Ranking learns from a table of users and items. Give such an upload's `id`."
        )
    refuse_other_options("dataset", dataset, _OPTIONS, "ranking")
    user, item = (_id_column(dataset, manifest, role) for role in ("user", "item"))
    if user is item:
        raise Refusal("dataset.item", "This is the users' column. Name the items' one.")
    if item.distinct < 2:
        raise Refusal("dataset.item", "It has fewer than two different values. Name another.")
    if user.distinct >= manifest.rows - user.missing:
        raise Refusal(
            "dataset.user",
            "No user is in two rows, so nothing tells which items go together. Name the column "
            "of the users, or of the sessions or baskets.",
        )
    if dataset.split_by and dataset.split_by.group in (user.name, item.name):
        raise Refusal(
            "dataset.split_by.group",
            "Ranking is measured on users and items that training has too. Split by time, or by "
            "another column such as the session.",
        )
    _check_target(dataset, manifest)
    if other:
        for column in (user, item):
            check_same_type(column, other)
        if (
            dataset.target
            and find_column(other, "dataset.validation", dataset.target).type != "number"
        ):
            raise Refusal("dataset.validation", f"Its {dataset.target!r} is not numbers.")
    warnings = [
        JobWarning(
            code="rows_without_id",
            message=f"{column.missing:,} rows have no {column.name!r} and are left out.",
        )
        for column in (user, item)
        if column.missing
    ]
    users = user.distinct
    if users >= MAX_COUNTED_VALUES:
        users = max(users, manifest.rows // _USUAL_ROWS_PER_USER)
    filled = dataset.model_copy(update={"validation": choose_validation(dataset, manifest.rows)})
    warnings += check_split(filled, manifest)
    return Data(filled, "interactions", None, rows=users, warnings=warnings)


def ranking_recipe(spec: JobSpec, data: Data) -> dict[str, Any]:
    """A row is a user, so a small log needs small batches and many epochs to get enough steps."""
    least, most = _BATCH_SIZES
    usual = min(max(2 ** round(math.log2(data.rows / _STEPS_PER_EPOCH)), least), most)
    batch_size = spec.batch_size or max(usual, spec.micro_batch_size or 0)
    steps = max(_STEPS_PER_EPOCH, math.ceil(data.rows / batch_size))
    optimizer = MODELS[DEFAULT_MODELS["interactions"]].defaults["optimizer"]
    # The decay of an epoch stays the same, or rare items would fade between two visits.
    decay = float(f"{optimizer['weight_decay'] * _STEPS_PER_EPOCH / steps:.2g}")
    return {
        "epochs": max(_FEWEST_EPOCHS, round(_STEPS / steps)),
        "batch_size": batch_size,
        "optimizer": optimizer | {"weight_decay": decay},
        "schedule": {"name": "cosine"},
    }


def _id_column(dataset: DatasetSpec, manifest: Manifest, role: str) -> Column:
    column = find_column(manifest, f"dataset.{role}", getattr(dataset, role))
    if column.name == dataset.target:
        raise Refusal(
            "dataset.target", f"{column.name!r} is the {role}. Ranking needs no target: remove it."
        )
    if column.type == "datetime":
        raise Refusal(
            f"dataset.{role}",
            f"{column.name!r} was read as times. For ids, upload it with the type category.",
        )
    return column


def _check_target(dataset: DatasetSpec, manifest: Manifest) -> None:
    if not dataset.target:
        if dataset.min_target is not None:
            raise Refusal("dataset.min_target", "Name the column to compare with dataset.target.")
        return
    target = find_column(manifest, "dataset.target", dataset.target)
    if target.type != "number":
        raise Refusal(
            "dataset.target",
            f"For ranking it is a strength, such as plays or stars, and {target.name!r} is not "
            "numbers. Remove it to count every row alike.",
        )
    highest = max((value for value in target.values or () if isinstance(value, int)), default=None)
    if highest is None:
        return
    if dataset.min_target is None and highest <= 0:
        raise Refusal("dataset.target", "No value is above 0. Set dataset.min_target.")
    if dataset.min_target is not None and highest < dataset.min_target:
        raise Refusal("dataset.min_target", f"No row reaches it. Give at most {highest}.")
