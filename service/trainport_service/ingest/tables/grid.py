"""Takes out of a grid's rows what people put there that is not data."""

import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainport.refusal import Refusal
from trainport_service.ingest.intake import Intake, shown
from trainport_service.ingest.tables.layout import Layout, Row
from trainport_service.ingest.tables.numbers import parse_number
from trainport_service.ingest.tables.raw import Block, cleaned_block, text_array

_BLOCK_CELLS = 500_000
_MAX_FOOTER_ROWS = 20
TOTAL = re.compile(
    r"(?i)((grand |sub)?totals?|sum|summe|gesamt|totale|totaal|итого|合计|总计|合計|총계|합계)\W*"
)


def blocks_of_rows(rows: Iterable[Row], layout: Layout, intake: Intake) -> Iterator[Block]:
    """Blocks from rows that need not all be as long as the header."""
    width = len(layout.names)
    even: list[Row] = []
    for row in rows:
        if len(row.cells) != width and row.filled:
            where = f"{layout.place} {row.line:,}"
            if row.cells[0].startswith("#") and layout.place == "line" and not intake.predicting:
                intake.warn("comment_lines", "Skipped comments", where)
                continue
            _check_uneven(row, where, layout, intake)
        cells = [own or cell for own, cell in zip_longest(row.written, row.cells, fillvalue="")]
        even.append(Row(row.line, (cells + [""] * width)[:width]))
        if len(even) * width > _BLOCK_CELLS:
            yield _block(even, layout)
            even = []
    if even:
        yield _block(even, layout)


def _check_uneven(row: Row, where: str, layout: Layout, intake: Intake) -> None:
    width = len(layout.names)
    if extra := next(filter(None, row.cells[width:]), None):
        fix = "Remove it, or give its column a name."
        if layout.place == "line":
            fix = "Put quotes around cells that hold the delimiter, or set `delimiter`."
        raise Refusal(
            "file",
            f"{where.capitalize()} has {len(row.cells):,} cells, but the table has {width:,} "
            f"columns; {shown(extra)} is left over. {fix}",
        )
    named = width
    while named and layout.names[named - 1] in layout.unnamed and layout.header:
        named -= 1
    if layout.place == "line" and not named <= len(row.cells) <= width:
        summary = f"Rows without exactly {width:,} cells were filled up with missing values"
        intake.warn("uneven_rows", summary, f"{where} has {len(row.cells):,}")


def _block(rows: list[Row], layout: Layout) -> Block:
    columns = zip(*(row.cells for row in rows), strict=True)
    cells = {name: text_array(each) for name, each in zip(layout.names, columns, strict=True)}
    return cleaned_block(np.array([row.line for row in rows]), cells)


def tidied(blocks: Iterator[Block], layout: Layout, intake: Intake) -> Iterator[Block]:
    """The blocks without blank rows, repeats of the header, and totals or notes at the end."""
    held = None
    for block in blocks:
        unwanted = _repeated_headers(block, layout, intake)
        # Predictions are matched to rows by position, so there a blank row is kept.
        if not intake.predicting:
            unwanted |= _blank_rows(block)
        if unwanted.any():
            block = block.take(~unwanted)
        if held is not None and (~_blank_rows(block)).sum() <= _MAX_FOOTER_ROWS:
            block = _joined(held, block)
        elif held is not None:
            yield held
        held = block
    if held is not None:
        yield _without_footer(held, layout, intake)


def _joined(first: Block, second: Block) -> Block:
    cells, written = (
        {name: pa.concat_arrays([upper[name], lower[name]]) for name in upper}
        for upper, lower in ((first.cells, second.cells), (first.written, second.written))
    )
    return Block(np.concatenate([first.lines, second.lines]), cells, written)


def _blank_rows(block: Block) -> NDArray[np.bool_]:
    blank = np.ones(len(block.lines), dtype=bool)
    for cells in block.cells.values():
        blank &= cells.is_null().to_numpy(zero_copy_only=False)
        if not blank.any():
            break
    return blank


def _repeated_headers(block: Block, layout: Layout, intake: Intake) -> NDArray[np.bool_]:
    """Files that were joined end to end bring their headers along."""
    named = [pair for pair in zip(layout.names, layout.header or [], strict=False) if pair[1]]
    words = [cell for _, cell in named if not parse_number(cell)]
    repeated = np.full(len(block.lines), len(named) > 1 and bool(words))
    for name, cell in named:
        if not repeated.any():
            break
        same = pc.equal(block.cells[name], pa.scalar(cell, pa.string())).fill_null(False)
        repeated &= same.to_numpy(zero_copy_only=False)
    for line in block.lines[repeated]:
        intake.warn("repeated_header", "Skipped repeats of the header", f"{layout.place} {line:,}")
    return repeated


def _without_footer(block: Block, layout: Layout, intake: Intake) -> Block:
    filled = np.flatnonzero(~_blank_rows(block)).tolist()
    footer: list[int] = []
    while (
        len(filled) > 1 and len(footer) < _MAX_FOOTER_ROWS and _is_footer(block, filled[-1], intake)
    ):
        footer.insert(0, filled.pop())
    end = filled[-1] + 1 if filled else 0
    for row in footer:
        text = next(cells[row].as_py() for cells in block.cells.values() if cells[row].is_valid)
        example = f"{layout.place} {block.lines[row]:,}, {shown(text)}"
        intake.warn("footer_rows", "Skipped totals and notes below the table", example)
    return block if end == len(block.lines) else block.take(np.arange(len(block.lines)) < end)


def _is_footer(block: Block, row: int, intake: Intake) -> bool:
    filled = [cells for cells in block.cells.values() if cells[row].is_valid]
    label, *others = (cells[row].as_py() for cells in filled)
    if label == "```":
        return True
    if pc.equal(filled[0], pa.scalar(label, pa.string())).true_count > 1:
        return False
    if others:
        return bool(TOTAL.fullmatch(label)) and all(map(parse_number, others))
    is_first_cell = filled[0] is next(iter(block.cells.values()))
    note = r"^#|: | \w+ " if len(block.cells) > 2 else r"^#|^\w+: "
    is_note = is_first_cell and len(block.cells) > 1 and bool(re.search(note, label))
    return is_note and not intake.predicting
