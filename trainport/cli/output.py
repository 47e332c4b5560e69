"""Writing to the terminal. Text that came from a user or a job is never markup or an escape."""

import json
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import islice
from typing import TypeVar

from pydantic_core import to_jsonable_python
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

PIPED_WIDTH = 10_000

# Control characters but newline and tab, and those that break lines or reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_LISTING_ROUTE = re.compile(
    r"GET /v1/(jobs|datasets|files|workers|models|comparisons|sweeps|endpoints)(?= )"
)

Item = TypeVar("Item")


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    REFUSED = 2
    UNREACHABLE = 3
    STOPPED = 4
    INTERRUPTED = 130


class Failure(Exception):
    """The command cannot do what was asked. The message names the fix."""


def _console(*, stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    return console


out = _console(stderr=False)
err = _console(stderr=True)


def harmless(text: str) -> str:
    """`text` with whatever a terminal would obey spelt out, as `\\x1b` is."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(harmless(text), style), soft_wrap=True)


def complain(message: str) -> None:
    message = _LISTING_ROUTE.sub(r"`trainport \1`", message)
    err.print(Text.assemble(("Error: ", "bold red"), harmless(message)), soft_wrap=True)


def print_json(value: object, *, indent: int | None = 2) -> None:
    print(json.dumps(to_jsonable_python(value), indent=indent))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str | Text]], *, wrap: Sequence[str] = ()
) -> None:
    """Only the columns in `wrap` give way in a narrow terminal, so that ids stay whole."""
    columns = (
        Column(Text(_one_line(header)), no_wrap=header not in wrap, overflow="fold")
        for header in headers
    )
    table = Table(*columns, box=None, pad_edge=False, show_header=any(map(str.strip, headers)))
    for row in rows:
        table.add_row(*(Text(_one_line(cell)) if isinstance(cell, str) else cell for cell in row))
    for line in out.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        out.print(text, soft_wrap=True)


def print_numbers(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """As `print_table`, which would take minutes over 100,000 rows."""
    names, rows = [_one_line(header) for header in headers], list(rows)
    widths = [max(map(cell_len, column)) for column in zip(names, *rows, strict=True)]
    say(out, "  ".join(map(set_cell_size, names, widths)).rstrip(), "bold")
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def _one_line(cell: str) -> str:
    """A line break in a cell would pass for another row."""
    return harmless(cell).replace("\n", "\\n")


def print_newest(
    items: Iterator[Item], limit: int, as_json: bool, show: Callable[[list[Item]], None], none: str
) -> None:
    found = list(islice(items, limit or None))
    if as_json:
        print_json(found)
    elif found:
        show(found)
    else:
        say(err, none)
    if next(items, None) is not None:
        say(err, f"These are the newest {limit}. --limit 0 shows all.", "dim")


class NoteHandler(logging.Handler):
    """Shows the client's notes, such as on an outage or a file that it leaves out."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread != threading.main_thread().ident:  # It would only say the same again.
            return
        # Not through `err`: while a progress bar shows, only `sys.stderr` prints above it.
        print(harmless(record.getMessage()), file=sys.stderr)
