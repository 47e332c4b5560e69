"""Finds where a table begins in a grid of cells, and whether its first row names the columns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

from trainport.refusal import Refusal
from trainport_service.ingest.intake import Intake, listed, shown
from trainport_service.ingest.tables.dates import parse_date
from trainport_service.ingest.tables.missing import MISSING_WORDS
from trainport_service.ingest.tables.numbers import parse_number
from trainport_service.ingest.tables.raw import (
    Place,
    check_width,
    clean_name,
    column_names,
    wrong_number_of_names,
)

HEAD_ROWS = 300
_MAX_TITLE_ROWS = 100
_SENTENCE_BYTES = 25
_SAMPLED_ROWS = 60
_SAMPLED_CELLS = 10_000
_COMMENT = re.compile(r"#|//|%+ |-- ")
_UNDERLINE = re.compile(r"[-=:]*")


class Row(NamedTuple):
    line: int
    cells: list[str]
    written: Sequence[str] = ()
    """The cells with the spaces around them."""

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Layout:
    names: list[str]
    unnamed: frozenset[str]
    header: list[str] | None
    """The header's cells as the file has them."""
    first_line: int
    """The first line that may hold data."""
    place: Place


def no_rows() -> Refusal:
    return Refusal("file", "The table has no rows of data. Export it again with its rows.")


def find_layout(head: list[Row], place: Place, intake: Intake) -> Layout:
    rows = [row for row in head if row.filled]
    if not rows:
        raise no_rows()
    check_width(max(len(row.cells) for row in rows))
    known = _known_names(intake)
    start = 0
    if intake.options.skip_rows is None:
        start = _count_comments(rows, known)
        start += _find_start(rows[start:], known)
    for row in rows[:start]:
        summary = "Skipped what stands above the table (`skip_rows` sets how much)"
        text = shown(" ".join(filter(None, row.cells)))
        intake.warn("title_rows", summary, f"{place} {row.line:,}, {text}")
    first, body = rows[start], rows[start + 1 :]
    has_header = intake.options.header
    if has_header is None:
        has_header = _names_any(first, known) or _is_header(first, body, place, intake)
    width = _usual_width(body or [first])
    if not has_header:
        found = _default_names([first, *body], max(width, len(first.cells)), place, intake)
        return _layout(found, None, first.line, place, intake)
    found = [known.get(cell.casefold(), cell) for cell in first.cells]
    if len(found) + 1 == width and _has_row_names(body, width):
        intake.warn(
            "row_names", "The header is one name short, so column 1 is taken for row names."
        )
        found.insert(0, "")
    elif not any(row.cell(column) for row in body for column in range(len(found), width)):
        found += [""] * (width - len(found))
    last = first
    if _is_units_row(body):
        last = body[0]
        intake.warn(
            "units_row", f"Skipped {place} {last.line:,}, which holds units or a rule, not data."
        )
    after = next((row.line for row in head if row.line > last.line), None)
    if after is None:
        raise no_rows()
    return _layout(found, first.cells, after, place, intake)


def _layout(
    found: list[str], header: list[str] | None, first_line: int, place: Place, intake: Intake
) -> Layout:
    names = column_names(found, intake)
    named = len(intake.options.columns or [])
    unnamed = frozenset(
        name for name, cell in zip(names[named:], found[named:], strict=True) if not cell
    )
    return Layout(names, unnamed, header, first_line, place)


def _known_names(intake: Intake) -> dict[str, str]:
    """Names that a header is expected to have, by how they are compared."""
    names = [*intake.request.column_names, *(intake.options.columns or [])]
    counts = Counter(name.casefold() for name in set(names))
    return {name.casefold(): clean_name(name) for name in names if counts[name.casefold()] == 1}


def _names_any(row: Row, known: dict[str, str]) -> bool:
    matches = sum(cell.casefold() in known and not _is_value(cell) for cell in row.cells)
    return matches > 0 and matches * 2 >= min(len(known), row.filled)


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _is_value(cell: str) -> bool:
    return cell.isdecimal() or bool(parse_number(cell) or parse_date(cell))


def _is_word(cell: str) -> bool:
    return bool(cell) and cell not in MISSING_WORDS and not _is_value(cell)


def _sample(body: list[Row]) -> list[Row]:
    width = max((len(row.cells) for row in body), default=1)
    return body[-min(_SAMPLED_ROWS, 3 + _SAMPLED_CELLS // width) :]


def _value_columns(body: list[Row]) -> list[int]:
    """The columns that hold mostly numbers or dates."""
    sample = _sample(body)
    columns = []
    for column in range(max((len(row.cells) for row in sample), default=0)):
        cells = [cell for row in sample if (cell := row.cell(column)) and cell not in MISSING_WORDS]
        if sum(map(_is_value, cells)) * 2 > len(cells):
            columns.append(column)
    return columns


def _count_comments(rows: list[Row], known: dict[str, str]) -> int:
    """The comments at the top, however many delimiters they hold."""
    count = next((n for n, row in enumerate(rows) if not _COMMENT.match(row.cells[0])), 0)
    if not count:
        return 0
    last, first, body = rows[count - 1], rows[count], rows[count + 1 :]
    if _names_any(last, known) or _names_any(first, known):
        header_follows = _names_any(first, known)
    elif values := _value_columns(body):
        header_follows = _names_values(first, values)
    else:
        is_data = not body or any(_fits_column(first, body, n) for n in range(len(first.cells)))
        header_follows = " " in last.cells[0] and not is_data
    if header_follows:
        return count
    # The last may be the header, as in `# x,y`, and any may be data, as in `#ff0000,red`.
    return next((n for n in range(count) if " " not in rows[n].cells[0]), count - 1)


def _find_start(rows: list[Row], known: dict[str, str]) -> int:
    """The index of the first row that is not a title, a comment or a row of group names."""
    top = rows[:_MAX_TITLE_ROWS]
    for index, row in enumerate(top):
        if _names_any(row, known):
            return index
    lower = rows[len(rows) // 2 :]
    usual = median_high(row.filled for row in lower)
    values = _value_columns(lower)
    if usual == 1 and (above := _count_above_one_column(rows)):
        return above
    start = next((index for index, row in enumerate(top) if not _is_title(row, usual)), 0)
    if titles := _count_cut_titles(rows[start:], usual, values):
        return start + titles + _find_start(rows[start + titles :], known)
    if (below := _header_below(rows[start:], usual, values)) is not None:
        return start + below
    if values and not _names_values(rows[start], values):
        # No header came, so rows with many missing values were data, or a header with few names.
        return next((index for index in range(start) if rows[index].filled > 1), start)
    return start


def _is_title(row: Row, usual: int) -> bool:
    """Whether a row is much emptier than the `usual` number of filled cells."""
    if len(row.cells) == 2 and not row.cells[0]:
        return False  # pandas heads an index and one column so.
    first = next(filter(None, row.cells))
    is_remark = first.startswith(("#", "```")) or first.endswith((":", "\uff1a"))
    return row.filled * 2 <= usual or (is_remark and row.filled < usual)


def _count_cut_titles(rows: list[Row], usual: int, values: list[int]) -> int:
    """Titles that their commas have cut into cells. Unlike the table, they have a space there."""
    are_above = (_is_spaced(row) or _is_title(row, usual) for row in rows[:_MAX_TITLE_ROWS])
    count = next((index for index, is_above in enumerate(are_above) if not is_above), 0)
    header, body = rows[count], rows[count + 1 :]
    if not (count and body[1:]) or any(map(_is_spaced, body[:3])):
        return 0
    if values:
        return count * _names_values(header, values)
    columns = range(len(header.cells))
    if any(_fits_column(header, body, column) for column in columns):
        return 0  # They end with a header that was typed by hand.
    is_other_width = all(len(row.cells) != len(columns) for row in rows[:count])
    return count * (is_other_width or any(_fits_column(body[0], body[1:], n) for n in columns))


def _count_above_one_column(rows: list[Row]) -> int:
    """A title is as wide as such a table. It ends at a code fence or a blank line above a name."""
    gaps = [_is_set_apart(above, row) for above, row in pairwise(rows)]
    for index, (above, row) in enumerate(pairwise(rows[:-1][:10]), start=1):
        is_below = above.cells[0].startswith("```") or (gaps[index - 1] and not any(gaps[index:]))
        name = row.cells[0]
        if is_below and name.isidentifier() and _is_word(name):
            return 0 if any(each.cells[0].isidentifier() for each in rows[index + 1 :]) else index
    return 0


def _is_set_apart(above: Row, row: Row) -> bool:
    return row.line > above.line + 1 + "".join(above.cells).count("\n")


def _is_spaced(row: Row) -> bool:
    later = [cell for cell in row.written[1:] if cell.strip()]
    return bool(later) and all(cell.startswith(" ") for cell in later)


def _names_values(row: Row, values: list[int]) -> bool:
    """Whether a row has words above the columns of values, but for an unnamed index."""
    return sum(_is_word(row.cell(column)) for column in values) >= max(1, len(values) - 1)


def _header_below(rows: list[Row], usual: int, values: list[int]) -> int | None:
    """The header under group names or an export's details that are as wide as the table."""
    first = rows[0]
    may_be_details = usual <= 2 or first.filled < usual or not _names_values(first, values)
    may_be_groups = len(set(filter(None, first.cells))) < usual
    for index, (above, row) in enumerate(pairwise(rows[:-1][:10]), start=1):
        if (
            ((_is_set_apart(above, row) and may_be_details) or (index == 1 and may_be_groups))
            and row.cells != first.cells
            and sum(map(_is_word, row.cells)) == row.filled >= usual
            and _names_values(row, values)
        ):
            return index
    return None


def _is_header(first: Row, body: list[Row], place: Place, intake: Intake) -> bool:
    body = [row for row in body if row.cells != first.cells] or body
    if not body:
        return not any(map(_is_value, first.cells))
    values = _value_columns(body)
    if not values:
        return not any(_fits_column(first, body, column) for column in range(len(first.cells)))
    words = [first.cell(column) for column in values if _is_word(first.cell(column))]
    numbers = [first.cell(column) for column in values if _is_value(first.cell(column))]
    if len(words) >= max(1, len(numbers)) or _are_running_names(numbers, bool(words), body):
        return True
    if not numbers:
        return not any(_fits_column(first, body, column) for column in range(len(first.cells)))
    if words:
        raise Refusal(
            "header",
            f"{place.capitalize()} {first.line:,} has both words ({listed(words)}) and numbers "
            f"({listed(numbers)}) above columns of numbers. Set `header` to true if it names the "
            "columns, or to false if it is data.",
        )
    return False


def _fits_column(first: Row, body: list[Row], column: int) -> bool:
    """Whether a cell is one of the column's categories, or a sentence among sentences."""
    cell, below = first.cell(column), [row.cell(column) for row in body]
    if cell and below.count(cell) > 1:
        return True
    lengths = [len(each.encode()) for each in below]
    return min(len(cell.encode()), median_high(lengths)) >= _SENTENCE_BYTES and not cell.endswith(
        "?"
    )


def _are_running_names(numbers: list[str], beside_words: bool, body: list[Row]) -> bool:
    """Columns can be named 0, 1, 2 or 2019, 2020, 2021, or by dates."""
    if numbers and all(map(parse_date, numbers)):
        return not any(parse_date(cell) for row in _sample(body) for cell in row.cells)
    if len(numbers) < 2 or not all(cell.isdecimal() and len(cell) < 9 for cell in numbers):
        return False
    run = [int(cell) for cell in numbers]
    if any(later <= earlier for earlier, later in pairwise(run)):
        return False
    if beside_words:
        return True
    below = [cell for row in _sample(body) for cell in row.cells if _is_value(cell)]
    if run[0] >= 1900 and run[-1] <= 2100:
        are_years = [
            cell.isdecimal() and "1900" <= cell <= "2100" and len(cell) == 4 for cell in below
        ]
        return sum(are_years) * 4 < len(below)
    has_fractions = not all(cell.lstrip("-").isdecimal() for cell in below)
    return run == list(range(len(run))) and (len(run) > 4 or has_fractions)


def _is_units_row(body: list[Row]) -> bool:
    """Whether the first row underlines the header, or has only words above columns of values."""
    if len(body) > 1 and all(_UNDERLINE.fullmatch(cell) for cell in body[0].cells):
        return True
    cells = [body[0].cell(column) for column in _value_columns(body[1:])]
    return len(cells) > 1 and any(map(_is_word, cells)) and not any(map(_is_value, cells))


def _has_row_names(body: list[Row], width: int) -> bool:
    """R writes no header cell for its row names."""
    names = {row.cells[0] for row in body if len(row.cells) == width}
    return len(names) == len(body) > 1 and any(row.cells[-1] for row in body)


def _default_names(rows: list[Row], width: int, place: Place, intake: Intake) -> list[str]:
    used = max(column + 1 for row in rows for column, cell in enumerate(row.cells) if cell)
    used = min(used, width)
    if given := intake.options.columns:
        if len(given) < used:
            raise wrong_number_of_names(given, used)
        return [""] * width
    trained = intake.request.column_names
    names = trained if used <= len(trained) <= width else []
    if intake.options.header is None:
        taken = f"taken to be {listed(names)}" if names else "named column_1, column_2 and so on"
        intake.warn(
            "no_header",
            f"{place.capitalize()} {rows[0].line:,} looks like data, so the columns are {taken}. "
            "Set `columns` to name them, or `header` to true if it does hold their names.",
        )
    return [*names, *[""] * (width - len(names))]
