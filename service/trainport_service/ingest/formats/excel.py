"""An Excel workbook (.xlsx)."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any, NamedTuple
from xml.parsers import expat

from trainport.manifest import Manifest
from trainport.refusal import Refusal, suggest
from trainport_service.ingest.intake import Intake, Source, listed, refusing_damage, shown
from trainport_service.ingest.tables.grid import TOTAL, blocks_of_rows, tidied
from trainport_service.ingest.tables.layout import HEAD_ROWS, Layout, Row, find_layout
from trainport_service.ingest.tables.raw import RawTable
from trainport_service.ingest.tables.store import store_table

_PADDED_WITH_ZEROS = re.compile(r"0{2,30}(?:\.(0{1,15}))?")
# In quotes or after a backslash, a percent sign is only a label.
_PERCENT_FORMAT = re.compile(r'(?>"[^"]*"|[\\_*].|[^"%])*+%')


class _Percentage(str):
    """A fraction that the workbook shows as a percentage."""


class _Merge(NamedTuple):
    """Merged cells, counted from 1. Only the top left one holds the value."""

    left: int
    top: int
    right: int
    bottom: int


def recognises(source: Source) -> bool:
    return source.archive is not None and "xl/workbook.xml" in source.archive.NameToInfo


def read(source: Source, intake: Intake) -> Manifest:
    from openpyxl import load_workbook  # Here, since it would slow every other format's start.

    # openpyxl warns of styles and extensions, which do not matter here.
    with source.path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        with refusing_damage("The workbook"):
            book = load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            sheet = _choose_sheet(book, intake)
            merges = _merges(sheet)
            rows = _filled_down(_rows(sheet), merges)
            rows = islice(rows, intake.options.skip_rows, None)
            head = list(islice(rows, HEAD_ROWS))
            width = max((len(row.cells) for row in head), default=0)
            padded = [Row(row.line, row.cells + [""] * (width - len(row.cells))) for row in head]
            layout = find_layout(padded, "row", intake)
            data = (row for row in chain(head, rows) if row.line >= layout.first_line)
            percent_columns: set[str] = set()
            body = _noting_percentages(
                _filled_across(data, merges, layout), layout, percent_columns
            )
            table = RawTable(
                tidied(blocks_of_rows(body, layout, intake), layout, intake),
                place="row",
                typed=True,
                point_in_doubt=True,
                unnamed=layout.unnamed,
                percent_columns=percent_columns,
            )
            return store_table(table, intake)


def _choose_sheet(book: Any, intake: Intake) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if (wanted := intake.options.sheet) is not None:
        if wanted not in sheets:
            raise Refusal("sheet", f"There is no sheet {shown(wanted)}. {suggest(wanted, sheets)}")
        return sheets[wanted]
    filled = {
        title: sum(row.filled > 0 for row in islice(_rows(sheet), HEAD_ROWS))
        for title, sheet in sheets.items()
        if sheet.sheet_state == "visible"
    }
    if not any(filled.values()):
        raise Refusal("file", "The workbook's visible sheets are empty. Check the file.")
    # The first sheet, unless it is only a cover or notes beside a much longer one.
    chosen = next(title for title, rows in filled.items() if rows * 2 > max(filled.values()))
    if others := [title for title, rows in filled.items() if rows and title != chosen]:
        intake.warn(
            "sheet_chosen",
            f"Read the sheet {shown(chosen)} and not {listed(others)}. Set `sheet` for another.",
        )
    return sheets[chosen]


def _rows(sheet: Any) -> Iterator[Row]:
    with refusing_damage("The workbook"):
        sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
        for number, cells in enumerate(sheet.iter_rows(), start=1):
            texts = [_as_text(cell) for cell in cells]
            while texts and not texts[-1]:
                texts.pop()
            written = [cell.value if isinstance(cell.value, str) else "" for cell in cells]
            yield Row(number, texts, written[: len(texts)])


def _merges(sheet: Any) -> list[_Merge]:
    """They are listed after the rows, and openpyxl leaves them out when it streams a sheet."""
    from openpyxl.utils import range_boundaries

    merges = []

    def note(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            merges.append(_Merge(*map(int, range_boundaries(attributes["ref"]))))

    parser = expat.ParserCreate()
    parser.StartElementHandler = note
    with refusing_damage("The workbook"), sheet._get_source() as xml:
        parser.ParseFile(xml)
    return merges


def _within_merges(rows: Iterator[Row], merges: list[_Merge]) -> Iterator[tuple[Row, list[_Merge]]]:
    waiting = sorted(merges, key=lambda merge: merge.top, reverse=True)
    current: list[_Merge] = []
    for row in rows:
        while waiting and waiting[-1].top <= row.line:
            current.append(waiting.pop())
        current = [merge for merge in current if merge.bottom >= row.line]
        yield row, current


def _filled_down(rows: Iterator[Row], merges: list[_Merge]) -> Iterator[Row]:
    """Each row with the values that are merged into it from above. A blank row stays blank."""
    values: dict[int, str] = {}
    for row, current in _within_merges(rows, merges):
        for merge in current:
            if row.line == merge.top:
                values[merge.left] = row.cell(merge.left - 1)
            elif row.cells:
                _fill(row, merge.left - 1, merge.left, values[merge.left])
        yield row


def _filled_across(rows: Iterator[Row], merges: list[_Merge], layout: Layout) -> Iterator[Row]:
    """The same from the left, but for the notes and totals that span a table's columns."""
    for row, current in _within_merges(rows, merges):
        for merge in current:
            value = row.cell(merge.left - 1)
            if merge.right > merge.left and row.filled > 1 and not TOTAL.fullmatch(value):
                _fill(row, merge.left, min(merge.right, len(layout.names)), value)
        yield row


def _fill(row: Row, start: int, stop: int, value: str) -> None:
    row.cells.extend([""] * (stop - len(row.cells)))
    row.cells[start:stop] = [value] * (stop - start)


def _noting_percentages(rows: Iterator[Row], layout: Layout, found: set[str]) -> Iterator[Row]:
    for row in rows:
        if not TOTAL.fullmatch(row.cell(0)):
            cells = zip(layout.names, row.cells, strict=False)
            found.update(name for name, cell in cells if isinstance(cell, _Percentage))
        yield row


def _as_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return _number_as_text(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(value).strip()


def _number_as_text(value: float, number_format: str) -> str:
    text = str(int(value) if abs(value) < 2**53 and value == int(value) else value)
    if padded := _PADDED_WITH_ZEROS.fullmatch(number_format):
        code = f"{value:0{len(number_format)}.{len(padded[1] or '')}f}"
        text = code if float(code) == value else text
    if re.fullmatch(r"-?[1-9]\d*\.\d{3}|-?0\.\d{3}", text):
        text += "0"  # Unlike the text 1.234, this cannot be taken for a thousand.
    return _Percentage(text) if _PERCENT_FORMAT.match(number_format) else text
