"""Numbers as people write them: 1,234.5 and 1.234,5, $12, (3), 40 %."""

import re
import unicodedata
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainport.manifest import DecimalMark
from trainport_service.ingest.tables.raw import Example, Lines, distinct_matches, first_where

MARKS: tuple[DecimalMark, ...] = (".", ",")
_CURRENCIES = "$€£¥₹₩₽"
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u2212\u2013\u2019\xa0\u202f\u2009\uffe5", "--'   ¥"
)
_UNIT = (
    rf" ?(?:[%‰℃℉元{_CURRENCIES}]|°[CF]?|[kmµ]?g|[kcm]?m|ml|lbs?|ms|[KMGT]B)"
    r"| [^\W\d][^\W\d]{0,9}(?:/[a-z]+)?"
)
_NUMBER = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])?(?:(?P<currency>[{_CURRENCIES}]|R\$) ?)?(?P<late_sign>-)?"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?[.]?)(?P<power>[eE][-+]?[0-9]+)?"
    rf"(?P<unit>{_UNIT})?(?(open)\)|(?P<last_sign>-)?)"
)
_DIGITS = {
    mark: re.compile(
        rf"([0-9]*|[1-9][0-9]{{0,2}}(?:[{group}' ][0-9]{{3}})+|{lakhs})(?:[{mark}]([0-9]*))?"
    )
    for mark, group, lakhs in [(".", ",", "[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"), (",", ".", "")]
}
_INFINITY = re.compile(r"(?i)[-+]?inf(inity)?")
_MAX_CHARACTERS = 400
# Arrow rules most text out, so that Python sees only what may be a number.
_MAY_BE_NUMBER = (
    r"^(R?[^\pL\pN]{0,4}\pN[\pN\pZ.,'\x{2019}\x{ff0c}\x{ff0e}]*([eE][-+]?\d+)?\PN{0,16}"
    r"|(?i:[-+]?inf(inity)?))$"
)
_LOOKS_GROUPED = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_LEADING_ZERO = r"^0\d+([.,]\d+)?$"
# A text that begins with a zero and another digit sorts between these.
_PADDED_FROM, _PADDED_UNTIL = pa.scalar("00", pa.string()), pa.scalar("0:", pa.string())
_EXACT_FLOATS = 2**53
_INT64 = 2**63


class Number(NamedTuple):
    readings: dict[str, str]
    """Its plain spelling under each decimal mark that makes sense of it."""
    unit: str


def parse_number(text: str) -> Number | None:
    if len(text) > _MAX_CHARACTERS:
        return None
    match = _NUMBER.fullmatch(text if text.isascii() else text.translate(_TO_ASCII))
    if not match:
        return Number(dict.fromkeys(MARKS, text), "") if _INFINITY.fullmatch(text) else None
    signs = [sign for sign in match.group("open", "sign", "late_sign", "last_sign") if sign]
    sign = "-" if signs and signs != ["+"] else ""
    readings: dict[str, str] = {}
    for mark, pattern in _DIGITS.items():
        if digits := pattern.fullmatch(match["digits"]):
            whole = "".join(filter(str.isdigit, digits[1])) or "0"
            fraction = f".{digits[2]}" if digits[2] else ""
            readings[mark] = sign + whole + fraction + (match["power"] or "")
    unit = (match["currency"] or "") + (match["unit"] or "").strip()
    return Number(readings, unit) if readings and len(signs) < 2 else None


def _plain(cells: pa.Array, mark: str) -> tuple[pa.Array, pa.Array] | None:
    """The quick way: the cells with a point and their values, if every one is a bare number."""
    if len(cells) > 64 and _plain(cells[:64], mark) is None:
        return None
    if mark == ",":
        if pc.match_substring(cells, ".").true_count:
            return None
        cells = pc.replace_substring(cells, ",", ".")
    try:
        return cells, cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _parse_distinct(cells: pa.Array) -> tuple[pa.Array, list[Number | None]]:
    """Each cell's index, or null, into a list of parsed numbers."""
    indices, texts = distinct_matches(cells, _MAY_BE_NUMBER)
    return indices, [parse_number(text) for text in texts]


def _spelled(numbers: list[Number | None], mark: str, units: frozenset[str] | None) -> pa.Array:
    return pa.array(
        [
            number.readings.get(mark) if number and (not units or number.unit in units) else None
            for number in numbers
        ],
        pa.string(),
    )


def read_numbers(cells: pa.Array, mark: str, units: frozenset[str], whole: bool) -> pa.Array:
    """int64 or float64, with null for a cell that is no finite number in one of `units`."""
    if "" in units and (plain := _plain(cells, mark)):
        texts, values = plain
    else:
        indices, numbers = _parse_distinct(cells)
        texts = _spelled(numbers, mark, units).take(indices)
        values = texts.cast(pa.float64())
    finite = pc.is_finite(values)
    if finite.false_count:
        values = pc.if_else(finite, values, pa.scalar(None, pa.float64()))
    if not whole:
        return values
    integers = values.cast(pa.int64(), safe=False)
    if np.abs(values.drop_null().to_numpy()).max(initial=0) < _EXACT_FLOATS:
        return integers
    digits = pc.replace_substring_regex(texts, r"^\+|\.0*$", "")
    exact = pc.match_substring_regex(digits, r"^-?\d+$")
    return pc.if_else(exact, digits, integers.cast(pa.string())).cast(pa.int64())


def as_percentages(values: pa.Array, cells: pa.Array) -> pa.Array:
    """The values of a column in which a cell without a percent sign is a fraction."""
    hundredfold = pc.round(pc.multiply(values.cast(pa.float64(), safe=False), 100.0), 12)
    has_sign = pc.match_substring_regex(cells, "[%\uff05]")
    return pc.if_else(has_sign, values, hundredfold.cast(values.type, safe=False))


class NumberTally:
    """How well a column's cells read as numbers, under each decimal mark."""

    def __init__(self) -> None:
        self.fits = dict.fromkeys(MARKS, 0)
        self.whole = dict.fromkeys(MARKS, True)
        self.units = Counter[str]()
        self.ambiguous: Example | None = None
        """A cell whose value depends on the mark."""
        self.code: Example | None = None
        """A cell that would lose leading zeros or digits as a number."""
        self.twin: Example | None = None
        """A cell such as 1.10, if 1.1 is in its block too."""

    def add_bare(self, cells: pa.Array, lines: Lines) -> bool:
        """Count a block the quick way, if it holds only bare numbers. Returns whether it did."""
        for mark, other in (MARKS, MARKS[::-1]):
            if (plain := _plain(cells, mark)) and not pc.is_nan(plain[1]).true_count:
                self._add_plain(cells, lines, plain[1], mark, other)
                return True
        return False

    @property
    def proven_mark(self) -> DecimalMark | None:
        return None if len(set(self.fits.values())) == 1 else max(MARKS, key=self.fits.__getitem__)

    def main_units(self) -> frozenset[str]:
        """The commonest unit. A currency's sign is often left off, so it goes with none too."""
        named = [unit for unit in self.units if unit]
        if len(named) == 1 and unicodedata.category(named[0][-1]) == "Sc":
            return frozenset({"", *named})
        return frozenset([unit for unit, _ in self.units.most_common(1)] or [""])

    def count(self) -> int:
        return sum(self.units[unit] for unit in self.main_units())

    def _add_plain(
        self, cells: pa.Array, lines: Lines, values: pa.Array, mark: DecimalMark, other: DecimalMark
    ) -> None:
        count = len(cells) - cells.null_count
        if self.proven_mark != mark:
            marked = pc.match_substring(cells, mark).true_count
            self.fits[other] += count - marked
            if marked and (grouped := pc.match_substring_regex(cells, _LOOKS_GROUPED)).true_count:
                self.fits[other] += grouped.true_count
                self.ambiguous = self.ambiguous or first_where(grouped, cells, lines)
        self.fits[mark] += count
        self.units[""] += count
        self._note_values(cells, lines, values, mark)

    def _note_twin(self, cells: pa.Array, lines: Lines) -> None:
        padded = cells.filter(pc.ends_with(cells, "0")).unique()
        padded = padded.filter(pc.match_substring_regex(padded, r"^\d+\.\d\d+$"))
        if not len(padded):
            return
        shorter = pc.utf8_slice_codeunits(padded, 0, -1)
        if len(twins := padded.filter(pc.is_in(shorter, cells.filter(pc.is_in(cells, shorter))))):
            self.twin = first_where(pc.is_in(cells, twins), cells, lines)

    def add_spelled(self, cells: pa.Array, lines: Lines) -> None:
        indices, numbers = _parse_distinct(cells)
        if not any(numbers):
            return
        units = pa.array([number and number.unit for number in numbers], pa.string()).take(indices)
        for unit in pc.value_counts(units.drop_null()).to_pylist():
            if unit["values"] in self.units or len(self.units) < 100:
                self.units[unit["values"]] += unit["counts"]
        values = {}
        for mark in MARKS:
            values[mark] = _spelled(numbers, mark, None).cast(pa.float64()).take(indices)
            self.fits[mark] += len(cells) - values[mark].null_count
            self._note_values(cells, lines, values[mark], mark)
        if (differs := pc.not_equal(*values.values())).true_count:
            self.ambiguous = self.ambiguous or first_where(differs, cells, lines)

    def _note_values(
        self, cells: pa.Array, lines: Lines, values: pa.Array, mark: DecimalMark
    ) -> None:
        if mark == "." and not self.twin:
            self._note_twin(cells, lines)
        pattern = None
        if pc.and_(pc.greater_equal(cells, _PADDED_FROM), pc.less(cells, _PADDED_UNTIL)).true_count:
            pattern = _LEADING_ZERO
        if self.whole[mark]:
            numbers = values.to_numpy(zero_copy_only=False)
            numbers = numbers[np.isfinite(numbers)]
            if (np.floor(numbers) != numbers).any():
                self.whole[mark] = False
            elif np.abs(numbers).max(initial=0) >= _INT64:
                self.whole[mark] = False
                pattern = rf"{_LEADING_ZERO}|^\d{{19,}}$"
        if self.code or not pattern:
            return
        if (codes := pc.match_substring_regex(cells, pattern)).true_count:
            self.code = first_where(codes, cells, lines)
