"""Plain text, with a row for each paragraph or line. `delimited` hands over what is no table."""

import re
from collections.abc import Iterator
from itertools import groupby
from statistics import median_high
from typing import TextIO

import numpy as np

from trainport.manifest import Manifest, ReadOptions
from trainport_service.ingest.intake import Intake
from trainport_service.ingest.limits import MAX_ROW_CHARACTERS
from trainport_service.ingest.tables.raw import Block, RawTable, cleaned_block, text_array
from trainport_service.ingest.tables.store import store_table

_BLOCK_CHARACTERS = 4 * 2**20
_MIN_WORDS = 4
_MAX_HEADER_WORDS = 3
# With more, the blank lines are strays among rows of one line.
_MAX_LINES_A_PARAGRAPH = 40
_NEARLY_ALL = 0.9
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")
_SENTENCE_END = re.compile(r"[.!?…。\uff01\uff1f][\"'”\u2019»」)*_]*\s*$")
_CUT = re.compile(r"\S\t|\||[,;](?![\s\"'”\u2019]|\d{3}\b|$)")
_LABELLED = re.compile(r"\S+[,;]")
_PARAGRAPH_END = re.compile(r"\n\s*\n")


def resembles(start: str, intake: Intake) -> bool:
    """Whether a text begins with sentences, whose commas are a writer's, and with no header."""
    if intake.predicting and not intake.request.prompt_column:
        return False
    if intake.options != ReadOptions(encoding=intake.options.encoding):
        return False
    first, _, rest = start.strip().partition("\n")
    is_name = len(_WORD.findall(first)) <= _MAX_HEADER_WORDS and not _SENTENCE_END.search(first)
    if is_name and rest.partition("\n")[0].strip():
        return False
    rows = _paragraphs(start) or [line for line in start.split("\n") if line.strip()]
    if not rows or median_high(len(_WORD.findall(row)) for row in rows) < _MIN_WORDS:
        return False
    if sum(not _CUT.search(row) for row in rows) < _NEARLY_ALL * len(rows):
        return False
    if all(map(_LABELLED.match, rows)):
        return False
    has_commas = sum("," in row or ";" in row for row in rows) * 2 >= len(rows)
    return not has_commas or sum(bool(_SENTENCE_END.search(row)) for row in rows) * 2 > len(rows)


def read(text: TextIO, start: str, intake: Intake) -> Manifest:
    name = intake.request.prompt_column or "text"
    by_paragraph = bool(_paragraphs(start))
    intake.warn(
        "plain_text",
        f"Read as plain text, with a row for each {'paragraph' if by_paragraph else 'line'}. If it "
        "is a table, set `delimiter`.",
    )
    text.seek(0)
    return store_table(RawTable(_blocks(_rows(text, by_paragraph), name), place="line"), intake)


def _paragraphs(start: str) -> list[str]:
    """Empty if blank lines do not set the rows apart."""
    paragraphs = _PARAGRAPH_END.split(start.strip())
    lines = sum(paragraph.count("\n") + 1 for paragraph in paragraphs)
    are_rows = len(paragraphs) > 1 and lines <= _MAX_LINES_A_PARAGRAPH * len(paragraphs)
    return paragraphs if are_rows else []


def _rows(text: TextIO, by_paragraph: bool) -> Iterator[tuple[int, str]]:
    # What is cut off here is longer than any cell may be, and so is refused.
    lines = enumerate(iter(lambda: text.readline(2 * MAX_ROW_CHARACTERS), ""), start=1)
    for is_blank, run in groupby(lines, key=lambda line: line[1].isspace()):
        if is_blank:
            continue
        if by_paragraph:
            numbers, parts = zip(*run, strict=True)
            yield numbers[0], "".join(parts).removesuffix("\n")
        else:
            yield from ((number, line.removesuffix("\n")) for number, line in run)


def _blocks(rows: Iterator[tuple[int, str]], name: str) -> Iterator[Block]:
    lines: list[int] = []
    cells: list[str] = []
    characters = 0
    for line, cell in rows:
        if characters > _BLOCK_CHARACTERS:
            yield cleaned_block(np.array(lines), {name: text_array(cells)})
            lines, cells, characters = [], [], 0
        lines.append(line)
        cells.append(cell)
        characters += len(cell)
    yield cleaned_block(np.array(lines), {name: text_array(cells)})
