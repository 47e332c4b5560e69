"""Checks `dataset.split_by`, and warns of a random split where the data calls for another."""

import re

from trainport.defaults.columns import ITEM_COLUMN, USER_COLUMN, find_column
from trainport.manifest import Column, Manifest
from trainport.refusal import Refusal
from trainport.resources import JobWarning
from trainport.spec import DatasetSpec

# Months, weeks and quarters are read as categories. Written so, they sort in the order of time.
_PERIODS = [re.compile(rf"\d{{4}}{rest}") for rest in (r"[-/]\d\d", r"-?W\d\d", r"[- ]?Q[1-4]")]
_TIME_NAME = re.compile(r"(?i)(.*[\W_])?(timestamp|date)")
_BIRTH_NAME = re.compile(r"(?i)birth|born|geburt|naissance|nacimiento|出生|(^|[\W_])dob($|[\W_])")
_GROUP_NAME = re.compile(
    r"(?i)(patient|subject|participant|person|customer|client|user|member|account|household"
    r"|session|speaker|author|student|employee|device|individual|group)[\W_]?(id|no|nr|number)"
    r"|patient|participant|customer|user|speaker|uid"
)
_FEWEST_VALUES = 8
_ROWS_PER_GROUP = 1.25


def check_split(dataset: DatasetSpec, manifest: Manifest) -> list[JobWarning]:
    """For a `dataset` whose `validation` has been filled in."""
    is_fraction = isinstance(dataset.validation, float) and dataset.validation > 0
    if dataset.split_by is None:
        return _doubts_about_chance(dataset, manifest) if is_fraction else []
    field = f"dataset.split_by.{'time' if dataset.split_by.time else 'group'}"
    if not is_fraction:
        raise Refusal(
            "dataset.split_by",
            "This chooses the rows of a fraction. Give dataset.validation as one, such as 0.1, or "
            "remove split_by.",
        )
    column = find_column(manifest, field, dataset.split_by.column)
    if dataset.split_by.time and not _is_in_time_order(column):
        found = "times of day" if column.type == "datetime" else f"the type {column.type}"
        raise Refusal(
            field,
            f"{column.name!r} has {found}. Name a column of dates, of numbers, or of periods such "
            "as 2024-03; or upload this one with the type datetime.",
        )
    if column.lists or column.distinct < 2:
        problem = "holds lists" if column.lists else "has fewer than two different values"
        raise Refusal(field, f"{column.name!r} {problem}, so it cannot split rows. Name another.")
    if not column.missing:
        return []
    message = (
        f"{column.missing:,} rows have no {column.name!r}. They could belong on either side of the "
        "split, and are left out. Fill it in to use them."
    )
    return [JobWarning(code="rows_without_split_key", message=message)]


def _is_in_time_order(column: Column) -> bool:
    return column.type == "number" or _holds_dates(column)


def _holds_dates(column: Column) -> bool:
    if column.type == "datetime":
        return not (column.spelling and column.spelling.time_of_day)
    values = [str(value) for value in column.values or ()]
    return bool(values) and any(all(map(period.fullmatch, values)) for period in _PERIODS)


def _doubts_about_chance(dataset: DatasetSpec, manifest: Manifest) -> list[JobWarning]:
    names = [column.name for column in manifest.columns]
    # A recommender is meant to know its users, and is usually judged on a random split.
    if dataset.user or all(any(map(each.fullmatch, names)) for each in (USER_COLUMN, ITEM_COLUMN)):
        return []
    columns = [
        column
        for column in manifest.columns
        if column.name != dataset.target and column.distinct >= _FEWEST_VALUES
    ]
    warnings = []
    if time := next(filter(_dates_the_rows, columns), None):
        message = (
            f"The rows are dated by {time.name!r}, and a random split lets the model learn from "
            "the days around each validation row. If it is to predict what comes later, its scores "
            f'will be too good: set dataset.split_by to {{"time": "{time.name}"}}.'
        )
        warnings.append(JobWarning(code="may_need_time_split", message=message))
    for column in columns:
        rows = manifest.rows - column.missing
        if _GROUP_NAME.fullmatch(column.name) and rows >= _ROWS_PER_GROUP * column.distinct:
            message = (
                f"{rows:,} rows share {column.distinct:,} values of {column.name!r}, and a random "
                "split puts the same ones on both sides. If the model is to meet new ones, its "
                f'scores will be too good: set dataset.split_by to {{"group": "{column.name}"}}.'
            )
            return [*warnings, JobWarning(code="may_need_group_split", message=message)]
    return warnings


def _dates_the_rows(column: Column) -> bool:
    is_stamp = column.type == "number" and _TIME_NAME.fullmatch(column.name)
    return bool(is_stamp or _holds_dates(column)) and not _BIRTH_NAME.search(column.name)
