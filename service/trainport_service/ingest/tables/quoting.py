"""Cuts delimited text into chunks of whole rows whose quoting is regular.

CSV readers take any quote at the start of a cell as opening it, and swallow rows until the next
one. Here a quote opens a cell only if another closes that cell. Any other is text.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from trainport.refusal import Refusal
from trainport_service.ingest.limits import MAX_CELL_BYTES, MAX_ROW_CHARACTERS

_LOOK_AHEAD = 2 * MAX_CELL_BYTES
# Padding, byte-order marks of files that were joined, and DOS's end-of-file mark.
_INVISIBLE = "\0\ufeff\x1a"


class Chunk(NamedTuple):
    text: str
    first_line: int
    line_count: int
    stray_quote_lines: list[int]


def regular_chunks(
    file: TextIO, delimiter: str, first_line: int, size: int, width: int | None = None
) -> Iterator[Chunk]:
    """Chunks of about `size` characters. `width` is the number of columns, once it is known."""
    fixer = _QuoteFixer(delimiter, width)
    pending = ""
    while text := pending + _read_lines(file, size + _LOOK_AHEAD, first_line, pending):
        # A cell that opens before the limit closes within the look-ahead, or is too long anyway.
        limit = text.index("\n", min(size, len(text) - 1)) + 1
        fixed, end, strays = fixer.fix(text, limit)
        lines = []
        line, counted = first_line, 0
        for position in strays:
            line += text.count("\n", counted, position)
            counted = position
            lines.append(line)
        line_count = text.count("\n", 0, end)
        yield Chunk(fixed, first_line, line_count, lines)
        first_line += line_count
        pending = text[end:]


def _read_lines(file: TextIO, size: int, first_line: int, pending: str) -> str:
    text = file.read(max(0, size - len(pending)))
    if not text:
        return ""
    rest = "" if text.endswith("\n") else file.readline(MAX_ROW_CHARACTERS)
    if len(rest) == MAX_ROW_CHARACTERS:
        line = first_line + pending.count("\n") + text.count("\n")
        raise Refusal(
            "file",
            f"Line {line:,} has more than {MAX_ROW_CHARACTERS:,} characters. Check that this is "
            "a table with one row on each line.",
        )
    text += rest
    for character in _INVISIBLE:
        if character in text:
            text = text.replace(character, "")
    return text if text.endswith("\n") else text + "\n"


class _QuoteFixer:
    def __init__(self, delimiter: str, width: int | None) -> None:
        self._delimiter = delimiter
        self._width = width
        edge = re.escape(delimiter) + r"\n"
        inside = r'[^"\n\t]' if delimiter == "\t" else r'[^"\n]'
        # Text, quoted cells on one line, and quotes within a word need no closer look.
        # The groups are atomic since early releases of Python 3.11 misread `(?:…)` before `*+`.
        self._regular = re.compile(
            rf'(?>[^"]++|(?<![^{edge}])"(?>{inside}++|"")*+"(?=[{edge}])|(?<=[^{edge} ])")*+'
        )
        closing = rf'" *?(?=[{edge}])'
        self._doubled = re.compile(rf'"((?>[^"]++|"")*+){closing}')
        self._backslashed = re.compile(rf'"((?>[^"\\\n]++|\\.)*+){closing}')
        self._rest_of_cell = re.compile(rf"[^{edge}]*+")

    def fix(self, text: str, limit: int) -> tuple[str, int, list[int]]:
        """The rows up to about `limit` with regular quotes, where they end, and stray quotes."""
        pieces, strays = [], []
        copied = position = quoted_until = 0
        if text.find('"', 0, limit) < 0:
            position = limit
        while (quote := _end(self._regular, text, position, limit)) < limit:
            start = quote
            while self._delimiter != " " and start > position and text[start - 1] == " ":
                start -= 1
            if start and text[start - 1] not in (self._delimiter, "\n"):
                position = _end(self._rest_of_cell, text, quote, len(text))
                continue
            content, position = self._quoted_cell(text, quote, quoted_until)
            if content is None:
                strays.append(quote)
                content = text[quote:position].replace('"', '""')
            else:
                quoted_until = position
            pieces += [text[copied:start], '"', content, '"']
            copied = position
            if position >= limit:
                limit = text.index("\n", position) + 1
        return "".join([*pieces, text[copied:limit]]), limit, strays

    def _quoted_cell(self, text: str, quote: int, quoted_until: int) -> tuple[str | None, int]:
        """The cell's content with its quotes doubled, or None if it is not quoted; and its end."""
        cell = self._doubled.match(text, quote)
        if cell and not self._swallows_cells(text, cell, quoted_until):
            return cell[1], cell.end()
        if (cell := self._backslashed.match(text, quote)) and '\\"' in cell[1]:
            return re.sub(r'\\(["\\])', r"\1", cell[1]).replace('"', '""'), cell.end()
        return None, _end(self._rest_of_cell, text, quote, len(text))

    def _swallows_cells(self, text: str, cell: re.Match[str], quoted_until: int) -> bool:
        """Whether two stray quotes in tab-separated text just happen to pair up.

        Then each line between them is a whole row. With commas that proves nothing, since text is
        full of them.
        """
        if self._delimiter != "\t" or "\t" not in cell[1]:
            return False
        start = text.rfind("\n", 0, cell.start()) + 1
        if quoted_until > start:
            return False  # This row has already shown that it uses quotes.
        lines = text[start : text.index("\n", cell.end())].split("\n")
        widths = {line.count("\t") + 1 for line in lines if line.strip()}
        return widths == {self._width or text.count("\t", 0, text.index("\n")) + 1}


def _end(pattern: re.Pattern[str], text: str, start: int, limit: int) -> int:
    match = pattern.match(text, start, limit)
    assert match is not None
    return match.end()
