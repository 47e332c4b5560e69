"""What is learnt of a column on the first pass over all of its rows."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainport_service.ingest.tables.dates import DateTally, parse_date, parse_time_of_day
from trainport_service.ingest.tables.missing import MISSING_WORDS
from trainport_service.ingest.tables.numbers import NumberTally, parse_number
from trainport_service.ingest.tables.raw import Lines, content_bytes, nulled

_FIRST_CELLS = 10
_MAX_REMEMBERED = 1000
_MAX_REMEMBERED_BYTES = 200_000
_CHARACTERS_A_WORD = 2  # In scripts that are written without spaces.
_WORDS_IN_A_PHRASE = 2.75
_WORDS_IN_A_SENTENCE = 8
_MISSING_WORDS = pa.array(sorted(MISSING_WORDS))
_SHORT_CODE = re.compile(r"[A-Z]{2,5}")
_SHOUTED_WORDS = {"YES", "TRUE", "FALSE", "MALE", "LOW", "HIGH"}


class Survey:
    def __init__(self) -> None:
        self.present = 0
        """Cells that are not empty."""
        self.filled = 0
        """Cells that are not a word for a missing value either."""
        self.missing_words: set[str] = set()
        self.numbers = NumberTally()
        self.dates = DateTally()
        self.values: set[str] | None = set()
        """The different cells of blocks that were not all numbers; None once they are many."""
        self.first_cells: list[str] = []
        """Some from the first of those blocks."""
        self._words = 0.0

    def add(self, cells: pa.Array, lines: Lines) -> None:
        present = len(cells) - cells.null_count
        self.present += present
        self.filled += present
        if not present or (not self.missing_words and self.numbers.add_bare(cells, lines)):
            return
        is_missing = pc.is_in(cells, _MISSING_WORDS)
        if is_missing.true_count:
            self.filled -= is_missing.true_count
            self.missing_words.update(cells.filter(is_missing).unique().to_pylist())
            cells = nulled(cells, is_missing)
        if is_missing.true_count == present or self.numbers.add_bare(cells, lines):
            return
        self._remember(cells)
        self.first_cells = self.first_cells or cells.drop_null()[:_FIRST_CELLS].to_pylist()
        self._count_words(cells.drop_null())
        if self.values is None or any(
            parse_number(each) or parse_date(each) or parse_time_of_day(each)
            for each in self.values
        ):
            self.numbers.add_spelled(cells, lines)
            self.dates.add(cells, lines)

    def is_text(self) -> bool:
        """Text has several words a cell and seldom repeats itself."""
        words = self._words / max(1, self.filled)
        if self.values is None:
            return words >= _WORDS_IN_A_PHRASE
        distinct = len(self.values)
        is_varied = distinct * 2 > self.filled or (distinct > 50 and words >= 5)
        return words >= _WORDS_IN_A_SENTENCE or (words >= _WORDS_IN_A_PHRASE and is_varied)

    def is_boolean(self) -> bool:
        values = {value.lower() for value in self.values or ()}
        return bool(values) and values <= {"true", "false"}

    def holds_short_codes(self) -> bool:
        """Among EU and APAC, or DE and FR, `NA` is North America or Namibia."""
        values = self.values or set()
        codes = sum(bool(_SHORT_CODE.fullmatch(value)) for value in values - _SHOUTED_WORDS)
        return codes > 0.7 * len(values)

    def _count_words(self, cells: pa.Array) -> None:
        content = content_bytes(cells)
        self._words += len(cells) + np.count_nonzero(content == ord(" "))
        if content.max() > 127:
            chinese_or_japanese = (content >= 0xE3) & (content <= 0xE9)
            thai_or_lao = (content[:-1] == 0xE0) & (content[1:] >= 0xB8) & (content[1:] <= 0xBB)
            unspaced = np.count_nonzero(chinese_or_japanese) + np.count_nonzero(thai_or_lao)
            self._words += unspaced / _CHARACTERS_A_WORD

    def _remember(self, cells: pa.Array) -> None:
        if self.values is None:
            return
        distinct = cells.unique().drop_null()
        self.values.update(distinct[: _MAX_REMEMBERED + 1].to_pylist())
        if len(self.values) > _MAX_REMEMBERED or sum(map(len, self.values)) > _MAX_REMEMBERED_BYTES:
            self.values = None
