"""Stores a table in two passes: one to learn every column's type from all rows, one to convert."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainport.manifest import TABLE_FILE, Column, Manifest
from trainport.memo import once_for_each
from trainport.refusal import Refusal
from trainport_service.ingest.intake import Intake, shown
from trainport_service.ingest.language.columns import LanguageColumns, twin_of
from trainport_service.ingest.limits import MAX_BYTES, MAX_CELL_BYTES, MAX_CHAT_BYTES, MAX_ROWS
from trainport_service.ingest.request import IngestRequest
from trainport_service.ingest.tables.as_trained import KnownCategories
from trainport_service.ingest.tables.dates import TIMESTAMP, read_dates, read_times_of_day
from trainport_service.ingest.tables.layout import no_rows
from trainport_service.ingest.tables.numbers import as_percentages, parse_number, read_numbers
from trainport_service.ingest.tables.plan import ColumnPlan, plan_columns
from trainport_service.ingest.tables.profile import profile_table
from trainport_service.ingest.tables.raw import (
    Block,
    Example,
    Lines,
    RawTable,
    first_where,
    nulled,
    where,
)
from trainport_service.ingest.tables.survey import Survey

_SPOOL_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_LINES = ""  # No column can have this name.


def store_table(table: RawTable, intake: Intake) -> Manifest:
    spool, path = intake.scratch / "cells.arrows", intake.stored / TABLE_FILE
    language = LanguageColumns(table, intake)
    with spool.open("wb") as file:
        surveys, rows = _survey(language, table, file, intake)

    def write(plans: list[ColumnPlan]) -> None:
        with pa.OSFile(str(spool)) as cells:
            _write(plans, cells, path, rows, table, intake)

    plans = _plan(surveys, language, write, table, intake)
    spool.unlink()
    profiles = profile_table(path, {plan.name: plan.type for plan in _own(plans)}, table, intake)
    profiles = [
        column.model_copy(update={"lists": column.name in table.label_columns})
        for column in profiles
    ]
    return _describe(plans, profiles, rows, language, intake)


def convert_table(table: RawTable, intake: Intake) -> tuple[Manifest, bytes]:
    """The same in memory, for a few rows to predict for. Their values are not counted."""
    language, spool, stored = LanguageColumns(table, intake), io.BytesIO(), io.BytesIO()
    surveys, rows = _survey(language, table, spool, intake)

    def write(plans: list[ColumnPlan]) -> None:
        stored.seek(stored.truncate(0))
        _write(plans, pa.BufferReader(spool.getvalue()), stored, rows, table, intake)

    plans = _plan(surveys, language, write, table, intake)
    columns = [
        Column(name=each.name, type=each.type, missing=0, distinct=0) for each in _own(plans)
    ]
    return _describe(plans, columns, rows, language, intake), stored.getvalue()


def _plan(
    surveys: dict[str, Survey],
    language: LanguageColumns,
    store: Callable[[list[ColumnPlan]], None],
    table: RawTable,
    intake: Intake,
) -> list[ColumnPlan]:
    """The plans with which `store` succeeded."""
    twins = {name: twin_of(name) for name in surveys if twin_of(name) in surveys}
    for twin in twins.values():
        del surveys[twin]

    def write(texts: set[str]) -> list[ColumnPlan]:
        plans = plan_columns(surveys, texts | table.label_columns, table, intake)
        needed = [
            ColumnPlan(twins[plan.name], "text", declared=True, missing_words=frozenset())
            for plan in plans
            if plan.name in twins and (plan.changes_cells or plan.name in language.changed)
        ]
        store([*plans, *needed])
        return [*plans, *needed]

    try:
        with intake.trial():
            return write(language.exact)
    except Refusal:
        # Answers that are mostly numbers, say, make no target. They can still be learnt as texts.
        if not (language.layout and twins):
            raise
        return write(language.exact | (twins.keys() - intake.options.types.keys()))


def _own(plans: list[ColumnPlan]) -> list[ColumnPlan]:
    """Without the twins that keep columns as they were written."""
    twins = {twin_of(plan.name) for plan in plans}
    return [plan for plan in plans if plan.name not in twins]


def _write(
    plans: list[ColumnPlan],
    spool: pa.NativeFile,
    target: Path | BinaryIO,
    rows: int,
    table: RawTable,
    intake: Intake,
) -> None:
    converters = [_Converter(plan, table, intake) for plan in plans]
    schema = pa.schema({plan.name: _stored_type(plan) for plan in plans})
    repetitive = [plan.name for plan in plans if plan.type == "category" or plan.whole]
    with pq.ParquetWriter(
        target, schema, use_dictionary=repetitive, write_statistics=False
    ) as file:
        for block in _read_spool(spool):
            file.write_table(pa.table([each.convert(block) for each in converters], schema=schema))
    for converter in converters:
        converter.report(rows)


def _describe(
    plans: list[ColumnPlan],
    profiles: list[Column],
    rows: int,
    language: LanguageColumns,
    intake: Intake,
) -> Manifest:
    stored, plans = {plan.name for plan in plans}, _own(plans)
    columns = []
    for plan, column in zip(plans, profiles, strict=True):
        update: dict[str, object] = {}
        if plan.type in ("number", "datetime"):
            update["spelling"] = plan.spelling
        if plan.name in language.with_messages:
            update |= {"format": "messages", "values": None, "counts": None}
        if twin_of(plan.name) in stored:
            update["as_written"] = twin_of(plan.name)
            if language.layout and (plan.missing_words or "spelling" in update):
                summary = (
                    "A language model gets these columns exactly as they were written. Their types "
                    "and missing values count only in a job with a `target`"
                )
                intake.warn("kept_as_written", summary, shown(plan.name))
        columns.append(column.model_copy(update=update))
    is_newer = language.with_messages or any(plan.spelling.needs_version_2 for plan in plans)
    return Manifest(
        format_version=2 if is_newer or any(column.lists for column in columns) else 1,
        kind="table",
        layout=language.layout,
        rows=rows,
        columns=columns,
    )


def _survey(
    language: LanguageColumns, table: RawTable, spool: BinaryIO, intake: Intake
) -> tuple[dict[str, Survey], int]:
    """Look at every cell, and keep the cleaned cells for the second pass."""
    surveys: dict[str, Survey] = {}
    stated_missing = pa.array(intake.options.missing, pa.string())
    rows = size_bytes = 0
    for block in language.blocks():
        columns = {_LINES: pa.array(block.lines, pa.int64())}
        for name, cells in block.cells.items():
            is_exact = name in language.exact
            if len(stated_missing) and not is_exact:
                cells = nulled(cells, pc.is_in(cells, stated_missing))
            is_long = is_exact or name in language.sources
            limit = MAX_CHAT_BYTES if is_long else MAX_CELL_BYTES
            _check_cell_size(name, cells, limit, block.lines, table)
            if name not in surveys:
                surveys[name] = Survey()
            if not is_exact:
                surveys[name].add(cells, block.lines)
            columns[name] = cells
        batch = pa.record_batch(columns)
        rows, size_bytes = rows + len(batch), size_bytes + batch.nbytes
        if rows > MAX_ROWS or size_bytes > 4 * MAX_BYTES:
            raise Refusal("file", "It holds more rows than can be stored. Send a part of them.")
        # A stream for each block, since later blocks may have more columns.
        with pa.ipc.new_stream(spool, batch.schema, options=_SPOOL_OPTIONS) as stream:
            stream.write_batch(batch)
    for name in table.list_columns:
        if name.partition(".")[0] not in language.sources:
            summary = "Left out lists and binary values, which fit in no cell, from these columns"
            intake.warn("nested_values", summary, shown(name))
    if not rows or not surveys:
        raise no_rows()
    if rows == 1 and not intake.predicting:
        raise Refusal("file", "The table has only one row. Send one with a row for each example.")
    return surveys, rows


def _check_cell_size(name: str, cells: pa.Array, limit: int, lines: Lines, table: RawTable) -> None:
    if cells.nbytes <= limit:
        return
    if (too_long := pc.greater(pc.binary_length(cells), limit)).true_count:
        raise Refusal(
            "file",
            f"{where(name, first_where(too_long, cells, lines), table)} is longer than the "
            f"{limit:,} bytes that a cell may have. Shorten it.",
        )


def _read_spool(spool: pa.NativeFile) -> Iterator[Block]:
    while spool.tell() < spool.size():
        [batch] = pa.ipc.open_stream(spool, options=pa.ipc.IpcReadOptions(use_threads=False))
        cells = dict(zip(batch.schema.names, batch.columns, strict=True))
        yield Block(cells.pop(_LINES).to_numpy(), cells, {})


@once_for_each
def _known_categories(request: IngestRequest) -> dict[str, KnownCategories]:
    return {name: KnownCategories(known) for name, known in request.categories.items() if known}


def _stored_type(plan: ColumnPlan) -> pa.DataType:
    if plan.type == "number":
        return pa.int64() if plan.whole else pa.float64()
    return TIMESTAMP if plan.type == "datetime" else pa.string()


class _Converter:
    """Converts one column, and answers for the cells that do not fit its type."""

    def __init__(self, plan: ColumnPlan, table: RawTable, intake: Intake) -> None:
        self._plan = plan
        self._table = table
        self._intake = intake
        self._missing_words = pa.array(plan.missing_words, pa.string())
        self._known = _known_categories(intake.request).get(plan.name)
        self._converted = 0
        self._misfits = 0
        self._first_misfit: Example | None = None

    def convert(self, block: Block) -> pa.Array:
        plan = self._plan
        if (cells := block.cells.get(plan.name)) is None:
            return pa.nulls(len(block.lines), _stored_type(plan))
        if plan.missing_words:
            cells = nulled(cells, pc.is_in(cells, self._missing_words))
        if plan.type == "number":
            values = read_numbers(cells, plan.spelling.decimal or ".", plan.units, plan.whole)
            if plan.spelling.fractions:
                values = as_percentages(values, cells)
        elif plan.spelling.time_of_day:
            values = read_times_of_day(cells)
        elif plan.type == "datetime":
            values = read_dates(cells, plan.order)
        else:
            for found, spelling in plan.respelled.items():
                cells = pc.if_else(pc.equal(cells, found), spelling, cells)
            return self._known.respell(cells) if self._known else cells
        self._converted += len(values) - values.null_count
        if values.null_count > cells.null_count:
            self._note_misfits(pc.and_(values.is_null(), cells.is_valid()), cells, block.lines)
        return values

    def _note_misfits(self, misfits: pa.Array, cells: pa.Array, lines: Lines) -> None:
        self._misfits += misfits.true_count
        self._first_misfit = self._first_misfit or first_where(misfits, cells, lines)
        if self._intake.predicting:
            fix = "as it was in training. Correct it, or leave the cell empty."
            number, unit = parse_number(self._first_misfit.text), max(self._plan.units)
            if self._plan.type == "number" and number and number.unit not in self._plan.units:
                wanted = f"in {shown(unit)}" if unit else "without a unit"
                fix = f"as in training, whose numbers were {wanted}. Convert it."
            raise self._refusal(self._first_misfit, fix)
        # Dividing by zero leaves infinities in many a table. They count as missing, with a warning.
        words = pc.and_not(misfits, pc.match_substring_regex(cells, r"(?i)^[-+]?inf(inity)?$"))
        if words.true_count and not self._plan.declared:
            name, kind = self._plan.name, self._plan.type
            raise self._refusal(
                first_where(words, cells, lines),
                "though most of that column is. Correct it, or set `types` to "
                f"{shown(f'{name}:{kind}')} to read such cells as missing values or to "
                f"{shown(f'{name}:category')} to keep them.",
            )

    def report(self, rows: int) -> None:
        if self._first_misfit is None:
            return
        if not self._converted:
            raise self._refusal(self._first_misfit, "nor is any other there. Check `types`.")
        first = where(self._plan.name, self._first_misfit, self._table)
        summary = "Cells that are not finite or do not fit their column's type were read as missing"
        self._intake.warn("unfit_cells", summary, f"{self._misfits:,} of {rows:,}, such as {first}")

    def _refusal(self, cell: Example, fix: str) -> Refusal:
        kind = "a number" if self._plan.type == "number" else "a date"
        if self._plan.spelling.time_of_day:
            kind = "a time of day"
        if self._plan.type == "number" and parse_number(cell.text):
            kind = "a finite number with the same unit and decimal mark"
        return Refusal("file", f"{where(self._plan.name, cell, self._table)} is not {kind}, {fix}")
