"""Writes CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable

# A spreadsheet would run text that begins like this, unless it is only a signed number.
_FORMULA = re.compile(r"(?![-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\Z)([\t\r]|\s*[-+=@])")


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_defused, row) for row in rows)
    return text.getvalue()


def _defused(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
