"""How a dataset is put into words, with a spec to start from."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rich.filesize import decimal

from trainport.cli import views
from trainport.cli.output import out, print_table, say
from trainport.cli.transfer import in_flags
from trainport.cli.watching import command_for
from trainport.client import Client
from trainport.data_resources import Dataset, DatasetColumn
from trainport.defaults.columns import ITEM_COLUMN, USER_COLUMN

COLUMNS_SHOWN = 60
CLASSES_SHOWN = 20
VALUES_SHOWN = 6
FIRST_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TARGET = re.compile(r"target|label|class|y|outcome|rating|sentiment", re.IGNORECASE)
_TIME = re.compile(r"year|month|day|date|time(stamp)?", re.IGNORECASE)


def print_datasets(datasets: list[Dataset]) -> None:
    rows = (
        (
            dataset.id,
            dataset.kind or dataset.status,
            "-" if dataset.rows is None else f"{dataset.rows:,}",
            "-" if dataset.size_bytes is None else decimal(dataset.size_bytes),
            views.ago(dataset.created_at),
            dataset.owner,
            dataset.name,
        )
        for dataset in datasets
    )
    print_table(["ID", "KIND", "ROWS", "SIZE", "CREATED", "OWNER", "NAME"], rows, wrap=["NAME"])


def print_dataset(client: Client, dataset: Dataset) -> None:
    say(out, dataset.id, "bold")
    if dataset.status != "ready":
        reason = dataset.error.message if dataset.error else None
        say(out, views.with_reason(f"{dataset.name} {dataset.status}", reason))
        return
    say(out, f"{dataset.name}: {_summary(dataset)}")
    if dataset.classes:
        say(out, f"{len(dataset.classes):,} classes: {_some(dataset.classes, CLASSES_SHOWN)}")
    if dataset.columns:
        out.print()
        _print_columns(dataset.columns)
    if dataset.warnings:
        out.print()
    for warning in dataset.warnings:
        say(out, f"warning: {in_flags(warning.message)}", "yellow")
    spec = first_spec(dataset)
    guess = " The target is a guess." if "target" in spec["dataset"] else ""
    say(out, f"\nA spec to start from.{guess}")
    say(out, "  " + json.dumps(spec, ensure_ascii=False), "bold")
    say(out, f"Save it as job.json, then: {command_for(client, 'submit', 'job.json', '--watch')}")


def first_spec(dataset: Dataset) -> dict[str, Any]:
    fields = {"id": dataset.id}
    if dataset.kind == "images":
        if dataset.columns and not dataset.classes:
            labels = [column for column in dataset.columns if not column.identifier]
            fields["target"] = _likely_target(labels or dataset.columns).name
        return {"dataset": fields}
    if dataset.layout or [column.name.lower() for column in dataset.columns] == ["text"]:
        model = {"name": "huggingface", "repo": FIRST_LANGUAGE_MODEL, "lora": True}
        return {"model": model, "dataset": fields}
    if dataset.columns:
        user, item = (_named(dataset.columns, name) for name in (USER_COLUMN, ITEM_COLUMN))
        rest = [c for c in dataset.columns if c not in (user, item)]
        if user and item and all(c.type == "datetime" or c.identifier for c in rest):
            return {"dataset": fields | {"user": user.name, "item": item.name}}
        target = _likely_target(rest or dataset.columns)
        fields["target"] = target.name
        others = [c for c in dataset.columns if c is not target and not c.identifier]
        if user and item and target.type == "number" and len(dataset.columns) <= 5:
            fields |= {"user": user.name, "item": item.name}
        elif len(others) == 1 and others[0].type == "text":
            fields["text"] = others[0].name
    return {"dataset": fields}


def _likely_target(columns: list[DatasetColumn]) -> DatasetColumn:
    usable = [
        column
        for column in columns
        if column.type in ("number", "category") and column.distinct > 1 and not column.identifier
    ]
    usable = [column for column in usable if not _TIME.fullmatch(column.name)] or columns
    # Unless its name gives it away, a target is at an edge of the table and seldom missing.
    return _named(usable, _TARGET) or min(usable[-1], usable[0], key=lambda c: c.missing > 0)


def _named(columns: list[DatasetColumn], name: re.Pattern[str]) -> DatasetColumn | None:
    return next((column for column in columns if name.fullmatch(column.name)), None)


def _summary(dataset: Dataset) -> str:
    rows = f"{dataset.rows or 0:,}"
    if dataset.kind == "images":
        width, height = dataset.image_size or ("?", "?")
        facts = [f"{rows} images", f"typically {width}x{height}"]
        facts += [f"{dataset.held_out_rows:,} held out"] if dataset.held_out_rows else []
    elif dataset.kind == "arrays":
        facts = [f"{rows} rows of the shape {dataset.shape}"]
    else:
        facts = [f"{rows} rows", f"{len(dataset.columns):,} columns"]
        facts += [f"{dataset.layout} layout"] if dataset.layout else []
    place = f"read in place at {dataset.path}" if dataset.in_place else None
    return ", ".join([*facts, place or decimal(dataset.size_bytes or 0)])


def _print_columns(columns: list[DatasetColumn]) -> None:
    rows = (
        (column.name, column.format or column.type, f"{column.missing:,}", _values(column))
        for column in columns[:COLUMNS_SHOWN]
    )
    print_table(["COLUMN", "TYPE", "MISSING", "VALUES"], rows, wrap=["COLUMN", "VALUES"])
    if len(columns) > COLUMNS_SHOWN:
        say(out, f"And {len(columns) - COLUMNS_SHOWN:,} more, which --json shows.", "dim")


def _values(column: DatasetColumn) -> str:
    if column.identifier:
        return f"{column.distinct:,} different; seems to be an id"
    return _some(column.values, VALUES_SHOWN) if column.values else f"{column.distinct:,} different"


def _some(values: Sequence[int | str], most: int) -> str:
    if len(values) <= most + 1:
        return ", ".join(map(str, values))
    return f"{', '.join(map(str, values[:most]))} and {len(values) - most:,} more"
