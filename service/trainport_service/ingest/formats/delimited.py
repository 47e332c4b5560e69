"""CSV, TSV and their kin."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainport.manifest import Manifest
from trainport.refusal import Refusal
from trainport_service.ingest.encoding import open_text
from trainport_service.ingest.formats import prose
from trainport_service.ingest.intake import Intake, Source
from trainport_service.ingest.limits import MAX_ROW_CHARACTERS
from trainport_service.ingest.tables.grid import blocks_of_rows, tidied
from trainport_service.ingest.tables.layout import HEAD_ROWS, Layout, Row, find_layout
from trainport_service.ingest.tables.numbers import parse_number
from trainport_service.ingest.tables.quoting import Chunk, regular_chunks
from trainport_service.ingest.tables.raw import Block, RawTable, cleaned_block, content_bytes
from trainport_service.ingest.tables.store import store_table

# Among equals the rarer character wins: commas are also found in numbers and sentences.
_DELIMITERS = "\t;|,"
_ONE_COLUMN = "\x1f"
_ROW_END = "\ufeff"  # No chunk holds this, nor a carriage return.
_HEAD_CHARACTERS = 2**20
_PROSE_CHARACTERS = 2**17
_EVEN_SHARE = 0.7
_CHUNK_CHARACTERS = 4 * 2**20
# Each block costs time for each column, so a wide table gets longer ones.
_CHUNK_CHARACTERS_A_COLUMN = 2**16
_MAX_CHUNK_CHARACTERS = 64 * 2**20
_EXCEL_HINT = re.compile(r'\ufeff?"?sep=([ -~\t])"?\W*')


def recognises(source: Source) -> bool:
    return True


def read(source: Source, intake: Intake) -> Manifest:
    csv.field_size_limit(4 * MAX_ROW_CHARACTERS)
    with open_text(source, intake) as text:
        start = text.read(_PROSE_CHARACTERS)
        if prose.resembles(start, intake) and not _is_cut_evenly(text):
            return prose.read(text, start, intake)
        text.seek(0)
        hint = _EXCEL_HINT.fullmatch(text.readline(100))
        skip = max(intake.options.skip_rows or 0, bool(hint))
        delimiter = intake.options.delimiter or (
            hint[1] if hint else _find_delimiter(text, skip, intake)
        )
        layout = find_layout(_head(text, skip, delimiter), "line", intake)
        table = RawTable(
            tidied(_blocks(text, delimiter, layout, intake), layout, intake),
            place="line",
            point_in_doubt=delimiter == ";",
            unnamed=layout.unnamed,
        )
        return store_table(table, intake)


def _rewind(text: TextIO, skip: int) -> None:
    text.seek(0)
    for _ in range(skip):
        text.readline(MAX_ROW_CHARACTERS)


def _head(text: TextIO, skip: int, delimiter: str) -> list[Row]:
    _rewind(text, skip)
    chunks = islice(regular_chunks(text, delimiter, skip + 1, _HEAD_CHARACTERS), 4)
    return list(islice((row for chunk in chunks for row in _rows(chunk, delimiter)), HEAD_ROWS))


def _is_cut_evenly(text: TextIO) -> bool:
    return any(_agreement(_head(text, 0, each)) >= _EVEN_SHARE for each in _DELIMITERS)


def _find_delimiter(text: TextIO, skip: int, intake: Intake) -> str:
    """The character that cuts most rows into the same number of cells."""
    _rewind(text, skip)
    start = text.read(_HEAD_CHARACTERS)
    lines = [line for line in start.split("\n", HEAD_ROWS)[:HEAD_ROWS] if line.strip()]
    if _is_one_column_of_numbers(lines):
        return _ONE_COLUMN
    if _is_cut_by_double_colons(lines):
        raise Refusal(
            "delimiter",
            "The cells seem to be separated by '::', and a delimiter is one character. Replace "
            "each '::' with a tab, or set `delimiter` if they are separated otherwise.",
        )
    shares = {each: _agreement(_head(text, skip, each)) for each in _DELIMITERS if each in start}
    if any(shares.values()):
        return max(shares, key=shares.__getitem__)
    rows = _head(text, skip, " ")[1:]
    cells = [cell for row in rows for cell in row.cells if cell]
    numbers = sum(parse_number(cell) is not None for cell in cells)
    if _agreement(rows) > 0.9 and numbers * 2 > len(cells):
        return " "
    if shares:
        summary = (
            "No character cuts the rows evenly, so each line is one cell. Else set `delimiter`."
        )
        intake.warn("one_column", summary)
    return _ONE_COLUMN


def _is_one_column_of_numbers(lines: list[str]) -> bool:
    """One name above numbers with decimal commas, which look just like two columns."""
    has_one_name = bool(lines) and not any(each in lines[0] for each in _DELIMITERS)
    return has_one_name and all(parse_number(line.strip()) for line in lines[1:])


def _is_cut_by_double_colons(lines: list[str]) -> bool:
    """As in the older MovieLens files, whose rows begin with an id."""
    counts = {line.count("::") for line in lines}
    return len(counts) == 1 and counts != {1} and all(re.match(r"\w+::", line) for line in lines)


def _agreement(rows: list[Row]) -> float:
    """The share of rows that have the usual number of cells; 0 if they are not being cut."""
    widths = [len(row.cells) for row in rows if row.filled and not row.cells[0].startswith("#")]
    cut = [index for index, width in enumerate(widths) if width > 1]
    if not cut:
        return 0
    usual = max(Counter(widths[index] for index in cut).values())
    # Titles and notes may frame a table. Sentences have a comma only here and there.
    is_framed_table = (
        usual > 1 and usual >= 0.8 * (cut[-1] + 1 - cut[0]) and usual * 4 > len(widths)
    )
    is_table = is_framed_table if cut[0] else len(cut) * 2 >= len(widths)
    return usual / len(widths) if is_table else 0


def _rows(chunk: Chunk, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(chunk.text), delimiter=delimiter, skipinitialspace=delimiter == " "
    )
    line = chunk.first_line
    for cells in reader:
        if delimiter == " " and cells and not cells[-1]:
            cells.pop()
        yield Row(line, [cell.strip() for cell in cells], cells)
        line = chunk.first_line + reader.line_num


def _blocks(text: TextIO, delimiter: str, layout: Layout, intake: Intake) -> Iterator[Block]:
    _rewind(text, layout.first_line - 1)
    width = len(layout.names)
    size = min(max(_CHUNK_CHARACTERS, _CHUNK_CHARACTERS_A_COLUMN * width), _MAX_CHUNK_CHARACTERS)
    for chunk in regular_chunks(text, delimiter, layout.first_line, size, width):
        for line in chunk.stray_quote_lines:
            summary = "Quotes that enclose no cell were kept as text"
            intake.warn("stray_quotes", summary, f"line {line:,}")
        if block := _parse_even_rows(chunk, delimiter, layout.names):
            yield block
        else:
            yield from blocks_of_rows(_rows(chunk, delimiter), layout, intake)


def _parse_even_rows(chunk: Chunk, delimiter: str, names: list[str]) -> Block | None:
    """The quick way, for a chunk whose rows all have the right number of cells.

    Arrow reserves as much memory for each column as the whole chunk has. So it gets one long
    column: each cell on a line of its own, and `_ROW_END` after each row.
    """
    if delimiter == " ":
        return None
    line_end = f"\r{_ROW_END}\r"
    data = chunk.text.encode().replace(delimiter.encode(), b"\r").replace(b"\n", line_end.encode())
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=["cell"], block_size=len(data), use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
        ),
        pyarrow.csv.ConvertOptions(column_types={"cell": pa.string()}, check_utf8=False),
    )
    cells, step = table["cell"].combine_chunks(), len(names) + 1
    ends = pc.indices_nonzero(pc.equal(cells, _ROW_END)).to_numpy()
    if not np.array_equal(ends, np.arange(len(names), len(cells), step)):
        return None
    rows = len(ends)
    cells = cells.take(np.arange(len(cells), dtype=np.int32).reshape(rows, step).T[:-1].ravel())
    heights = np.ones(rows, dtype=np.int64)
    if (content_bytes(cells) == ord("\r")).any():
        cells = pc.replace_substring(pc.replace_substring(cells, line_end, "\n"), "\r", delimiter)
        heights += pc.count_substring(cells, "\n").to_numpy().reshape(-1, rows).sum(axis=0)
    columns = {name: cells.slice(index * rows, rows) for index, name in enumerate(names)}
    return cleaned_block(chunk.first_line + heights.cumsum() - heights, columns)
