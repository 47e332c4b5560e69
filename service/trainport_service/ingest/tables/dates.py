"""Dates and times as people write them. A time with a zone becomes UTC."""

import re
from datetime import datetime, timedelta
from functools import lru_cache
from typing import get_args

import pyarrow as pa
import pyarrow.compute as pc

from trainport.manifest import DateOrder
from trainport_service.ingest.tables.raw import (
    Example,
    Lines,
    distinct_matches,
    first_where,
    nulled,
)

ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)
TIMESTAMP = pa.timestamp("us")
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number
    for number, name in enumerate(_MONTHS.split(), start=1)
    for length in (3, 4, None)
}
_PART = r"(?:[0-9]{1,4}(?:st|nd|rd|th)?|[a-z]{3,9})"
_BETWEEN = r"(?:[-/ 年月]|[.,] ?)"
_TIME = (
    r"(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])"
    r"(?::(?P<second>[0-5][0-9])(?:[.,](?P<fraction>[0-9]+))?)?(?:\s?(?P<half>[ap])m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<hours>[0-9]{2}):?(?P<minutes>[0-9]{2})?)?"
)
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<day>{_PART}{_BETWEEN}{_PART}{_BETWEEN}[0-9]{{1,4}})日?(?:(?:t|,? +){_TIME})?"
)
_TIME_OF_DAY = re.compile(_TIME)
_HAS_OFFSET = r"(?i)(z|utc|gmt|(:\d\d|t\d\d)[\d.,]*[ a-z]*[-+]\d\d:?(\d\d)?)$"
# Arrow rules most text out, so that Python sees only what may be a date.
_MAY_BE_DATE = (
    r"^([A-Za-z]{3,9},? )?\w{1,9}[-/., 年]{1,2}\w{1,9}[-/., 月]{1,2}\d{1,4}"
    r"日?([Tt, ]+\d{1,2}:\d\d.{0,30})?$"
)
# Not 08:00-17:00, which is a span and no offset.
_MAY_BE_TIME_OF_DAY = r"^\d{1,2}:\d\d[^-]{0,30}$"
_MAX_CHARACTERS = 80
_CENTURY_PIVOT = 69  # As POSIX has it: 68 is 2068, and 69 is 1969.


def parse_date(text: str) -> dict[DateOrder, datetime]:
    """What the text means under each order of day, month and year that makes sense of it."""
    match = len(text) <= _MAX_CHARACTERS and _DATE.fullmatch(text.lower())
    if not match or (time := _since_midnight(match)) is None:
        return {}
    try:
        return {order: day + time for order, day in _days(match["day"]).items()}
    except OverflowError:
        return {}


def parse_time_of_day(text: str) -> datetime | None:
    """That time on 1970-01-01."""
    match = _TIME_OF_DAY.fullmatch(text.lower())
    if not match or (time := _since_midnight(match)) is None:
        return None
    is_duration = match["hour"] == "24" and match["minute"] != "00"
    return None if is_duration else datetime(1970, 1, 1) + time % timedelta(days=1)


def _since_midnight(match: re.Match[str]) -> timedelta | None:
    hour = int(match["hour"] or 0)
    if hour > (12 if match["half"] else 24):
        return None
    if match["half"]:
        hour = hour % 12 + (12 if match["half"] == "p" else 0)
    offset = int(match["hours"] or 0) * 60 + int(match["minutes"] or 0)
    return timedelta(
        hours=hour,
        minutes=int(match["minute"] or 0) + (offset if match["sign"] == "-" else -offset),
        seconds=int(match["second"] or 0),
        microseconds=int((match["fraction"] or "")[:6].ljust(6, "0")),
    )


@lru_cache(maxsize=2**16)
def _days(text: str) -> dict[DateOrder, datetime]:
    parts = re.findall(r"[0-9]+|[a-z]{3,}", text)
    if len(parts) != 3:
        return {}
    first, second, third = parts
    if len(first) == 4 and first.isdigit():
        readings = dict.fromkeys(ORDERS, (first, second, third))
    elif first.isalpha():
        readings = dict.fromkeys(ORDERS, (third, first, second))
    elif second.isalpha():
        readings = dict.fromkeys(ORDERS, (third, second, first))
    elif " " in text.replace(". ", ".") or "," in text:
        return {}
    elif "." in text:
        # No one puts the month first with points, and 1.2.10 is a version.
        is_date = len(third) == 4 or len(text) == 8
        readings = dict.fromkeys(ORDERS if is_date else (), (third, second, first))
    else:
        readings = {"dmy": (third, second, first), "mdy": (third, first, second)}
        if len(third) == 2 == len(first):
            readings["ymd"] = (first, second, third)
    return {order: day for order, fields in readings.items() if (day := _day(*fields))}


def _day(year: str, month: str, day: str) -> datetime | None:
    if len(year) not in (2, 4) or len(day) > 2:
        return None
    century = 0 if len(year) == 4 else 1900 if int(year) >= _CENTURY_PIVOT else 2000
    try:
        return datetime(century + int(year), _MONTH_NUMBERS.get(month) or int(month), int(day))
    except ValueError:
        return None


def _iso(cells: pa.Array) -> pa.Array | None:
    """The quick way, for a block that is all in ISO 8601."""
    for kind in (TIMESTAMP, pa.timestamp("us", "UTC")):
        try:
            cells[:64].cast(kind)
            return cells.cast(kind).cast(TIMESTAMP)
        except pa.ArrowInvalid:
            continue
    return None


def _readings(cells: pa.Array, orders: tuple[DateOrder, ...]) -> dict[DateOrder, pa.Array]:
    if (times := _iso(cells)) is not None:
        return dict.fromkeys(orders, times)
    indices, texts = distinct_matches(cells, _MAY_BE_DATE)
    parsed = [parse_date(text) for text in texts]
    return {
        order: pa.array([each.get(order) for each in parsed], TIMESTAMP).take(indices)
        for order in orders
    }


def read_dates(cells: pa.Array, order: DateOrder) -> pa.Array:
    """Timestamps, with null for a cell that is no date."""
    return _readings(cells, (order,))[order]


def read_times_of_day(cells: pa.Array) -> pa.Array:
    """Timestamps on 1970-01-01, with null for a cell that is no time of day."""
    indices, texts = distinct_matches(cells, _MAY_BE_TIME_OF_DAY)
    return pa.array(map(parse_time_of_day, texts), TIMESTAMP).take(indices)


class DateTally:
    """How well a column's cells read as dates, under each order, or as times of day."""

    def __init__(self) -> None:
        self.fits = dict.fromkeys(ORDERS, 0)
        self.times_of_day = 0
        self.first_by_zoned: dict[bool, Example] = {}
        """The first cell with a UTC offset, and the first without."""
        self._disputes: dict[tuple[DateOrder, DateOrder], Example] = {}

    def add(self, cells: pa.Array, lines: Lines) -> None:
        readings = _readings(cells, ORDERS)
        times = pc.coalesce(*readings.values())
        if times.null_count > cells.null_count:
            times_of_day = read_times_of_day(cells)
            self.times_of_day += len(cells) - times_of_day.null_count
            times = pc.coalesce(times, times_of_day)
        if times.null_count == len(cells):
            return
        has_offset = pc.match_substring_regex(nulled(cells, times.is_null()), _HAS_OFFSET)
        for zoned, mask in ((True, has_offset), (False, pc.invert(has_offset))):
            if mask.true_count:
                self.first_by_zoned.setdefault(zoned, first_where(mask, cells, lines))
        for index, order in enumerate(ORDERS):
            self.fits[order] += len(cells) - readings[order].null_count
            for other in ORDERS[:index]:
                if (differs := pc.not_equal(readings[order], readings[other])).true_count:
                    self._disputes.setdefault((order, other), first_where(differs, cells, lines))

    def count(self) -> int:
        return max(self.fits.values())

    def best_orders(self) -> list[DateOrder]:
        return [order for order in ORDERS if self.fits[order] == self.count()]

    def dispute(self, orders: set[DateOrder]) -> Example | None:
        """A cell on which these orders disagree."""
        return next((cell for pair, cell in self._disputes.items() if orders >= set(pair)), None)
