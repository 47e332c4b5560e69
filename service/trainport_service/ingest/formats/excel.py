"""An Excel workbook (.xlsx)."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any

from trainport.manifest import Manifest
from trainport.refusal import Refusal, suggest
from trainport_service.ingest.intake import Intake, Source, listed, refusing_damage, shown
from trainport_service.ingest.tables.grid import blocks_of_rows, tidied
from trainport_service.ingest.tables.layout import HEAD_ROWS, Row, find_layout
from trainport_service.ingest.tables.raw import RawTable
from trainport_service.ingest.tables.store import store_table

_PADDED_WITH_ZEROS = re.compile(r"0{2,30}")


def recognises(source: Source) -> bool:
    return source.archive is not None and "xl/workbook.xml" in source.archive.NameToInfo


def read(source: Source, intake: Intake) -> Manifest:
    from openpyxl import load_workbook  # Here, since it would slow every other format's start.

    # openpyxl warns of styles and extensions, which do not matter here.
    with source.path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        with refusing_damage("The workbook"):
            book = load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            rows = _rows(_choose_sheet(book, intake), intake.options.skip_rows or 0)
            head = list(islice(rows, HEAD_ROWS))
            width = max((len(row.cells) for row in head), default=0)
            padded = [Row(row.line, row.cells + [""] * (width - len(row.cells))) for row in head]
            layout = find_layout(padded, "row", intake)
            body = (row for row in chain(head, rows) if row.line >= layout.first_line)
            blocks = tidied(blocks_of_rows(body, layout, intake), layout, intake)
            table = RawTable(
                blocks, place="row", typed=True, point_in_doubt=True, unnamed=layout.unnamed
            )
            return store_table(table, intake)


def _choose_sheet(book: Any, intake: Intake) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if (wanted := intake.options.sheet) is not None:
        if wanted not in sheets:
            raise Refusal("sheet", f"There is no sheet {shown(wanted)}. {suggest(wanted, sheets)}")
        return sheets[wanted]
    filled = {
        title: sum(row.filled > 0 for row in islice(_rows(sheet, 0), HEAD_ROWS))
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


def _rows(sheet: Any, skip: int) -> Iterator[Row]:
    with refusing_damage("The workbook"):
        sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
        for number, cells in enumerate(sheet.iter_rows(), start=1):
            texts = [_as_text(cell) for cell in cells]
            while texts and not texts[-1]:
                texts.pop()
            if number > skip:
                yield Row(number, texts)


def _as_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, int) and _PADDED_WITH_ZEROS.fullmatch(cell.number_format):
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, float) and re.fullmatch(r"-?\d+\.\d{3}", str(value)):
        return f"{value}0"  # Unlike the text 1.234, this cannot be taken for a thousand.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(value).strip()
