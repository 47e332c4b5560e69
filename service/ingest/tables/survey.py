"""What is learnt of a column on the first pass over all of its rows."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from service.ingest.tables.dates import DateTally
from service.ingest.tables.gaps import GAP_WORDS
from service.ingest.tables.numbers import NumberTally
from service.ingest.tables.raw import Lines, nulled

_MAX_REMEMBERED = 1000
_MAX_REMEMBERED_BYTES = 200_000
_WITHOUT_SPACES = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_CHARACTERS_A_WORD = 1.5
_GAP_WORDS = pa.array(sorted(GAP_WORDS))
_SHORT_CODE = re.compile(r"[A-Z]{2,5}")
_SHOUTED_WORDS = {"YES", "TRUE", "FALSE", "MALE", "LOW", "HIGH"}


class Survey:
    def __init__(self) -> None:
        self.present = 0
        """Cells that are not empty."""
        self.filled = 0
        """Cells that are not a word for a gap either."""
        self.gap_words: set[str] = set()
        self.numbers = NumberTally()
        self.dates = DateTally()
        self.values: set[str] | None = set()
        """The different cells of blocks that were not all numbers; None once they are many."""
        self._words = 0.0

    def add(self, cells: pa.Array, lines: Lines) -> None:
        self.present += len(cells) - cells.null_count
        is_gap = pc.is_in(cells, _GAP_WORDS)
        if is_gap.true_count:
            self.gap_words.update(cells.filter(is_gap).unique().to_pylist())
            cells = nulled(cells, is_gap)
        self.filled += len(cells) - cells.null_count
        if cells.null_count == len(cells) or self.numbers.add(cells, lines):
            return
        self.dates.add(cells, lines)
        self._count_words(cells.drop_null())
        self._remember(cells)

    def is_text(self) -> bool:
        """Text has several words a cell and seldom repeats itself."""
        words = self._words / max(1, self.filled)
        if self.values is None:
            return words >= 2.5
        distinct = len(self.values)
        is_varied = distinct * 2 > self.filled or (distinct > 50 and words >= 5)
        return words >= 8 or (words >= 2.5 and is_varied)

    def is_boolean(self) -> bool:
        values = {value.lower() for value in self.values or ()}
        return bool(values) and values <= {"true", "false"}

    def holds_short_codes(self) -> bool:
        """Among EU and APAC, or DE and FR, `NA` is North America or Namibia."""
        values = self.values or set()
        codes = sum(bool(_SHORT_CODE.fullmatch(value)) for value in values - _SHOUTED_WORDS)
        return codes > 0.7 * len(values)

    def _count_words(self, cells: pa.Array) -> None:
        self._words += len(cells) + pc.sum(pc.count_substring(cells, " ")).as_py()
        if pc.string_is_ascii(cells).false_count:
            unspaced = cells.filter(pc.match_substring_regex(cells, _WITHOUT_SPACES))
            characters = pc.sum(pc.utf8_length(unspaced)).as_py() or 0
            self._words += characters / _CHARACTERS_A_WORD - len(unspaced)

    def _remember(self, cells: pa.Array) -> None:
        if self.values is None:
            return
        distinct = cells.unique().drop_null()
        self.values.update(distinct[: _MAX_REMEMBERED + 1].to_pylist())
        if len(self.values) > _MAX_REMEMBERED or sum(map(len, self.values)) > _MAX_REMEMBERED_BYTES:
            self.values = None
