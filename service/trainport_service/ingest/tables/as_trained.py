"""Reads rows for prediction as the model's training read its own.

A cell that can be read in two ways means what it meant in training, whichever rows come with it.
If those rows speak against that, the file is refused and an option has to settle it.
"""

import pyarrow as pa
import pyarrow.compute as pc

from trainport.manifest import PADDED_NUMBER, DateOrder, DecimalMark
from trainport.refusal import Refusal
from trainport_service.ingest.intake import Intake
from trainport_service.ingest.tables.raw import RawTable, where
from trainport_service.ingest.tables.survey import Survey

_LOOKS_GROUPED = r"^(-?\d{1,3}\.\d{3})$"


def decimal_mark(
    name: str, surveys: dict[str, Survey], table: RawTable, intake: Intake
) -> DecimalMark | None:
    """None if no cell depends on it, or training does not tell."""
    spellings = intake.request.spellings
    trained, cell = spellings.get(name), surveys[name].numbers.ambiguous
    if cell is None or trained is None or trained.decimal is None:
        return None
    if intake.options.decimal:
        return intake.options.decimal
    hints: set[str | None] = {surveys[name].numbers.proven_mark}
    if hints == {None}:
        hints = {
            mark
            for other in spellings.keys() & surveys.keys()
            if (mark := surveys[other].numbers.proven_mark) != spellings[other].decimal
            and intake.options.types.get(other) == "number"
            and not (table.typed and mark == ".")
        }
        if len(surveys) > 1 and not table.typed and table.point_in_doubt != trained.semicolons:
            own = {survey.numbers.proven_mark for survey in surveys.values()} - {None}
            hints |= own or {"," if table.point_in_doubt else "."}
    if hints <= {None, trained.decimal}:
        return trained.decimal
    raise Refusal(
        "file",
        f"{where(name, cell, table)} can be two numbers: in training {trained.decimal!r} marked "
        "decimals, and these rows seem to be written otherwise. Write them all as in training, or "
        "send a file and set `decimal`.",
    )


def date_order(
    name: str, surveys: dict[str, Survey], table: RawTable, intake: Intake
) -> DateOrder | None:
    """None if no cell depends on it, or training does not tell."""
    spellings = intake.request.spellings
    trained = spellings[name].date_order if name in spellings else None
    if trained is None:
        return None
    if intake.options.date_order:
        return intake.options.date_order
    dates = surveys[name].dates
    hints = set(dates.best_orders())
    if len(hints) > 1 and trained in hints:
        hints = {trained}.union(
            *(
                best
                for other in spellings.keys() & surveys.keys()
                if len(best := surveys[other].dates.best_orders()) == 1
                and spellings[other].date_order not in best
            )
        )
    if (cell := dates.dispute({trained, *hints})) is None:
        return trained if trained in hints else None
    raise Refusal(
        "file",
        f"{where(name, cell, table)} can be more than one date: training's order was {trained}, "
        "and other dates here are not in it. Write them as in training or as 2024-03-25, or send "
        "a file and set `date_order`.",
    )


def check_offsets(name: str, survey: Survey, table: RawTable, intake: Intake) -> None:
    """A time with an offset becomes UTC, and nothing tells the zone of one without."""
    trained = intake.request.spellings.get(name)
    if trained is None or trained.zoned is None:
        return
    if cell := survey.dates.first_by_zoned.get(not trained.zoned):
        fault = "a UTC offset, and training's times had none. Write it in their local time"
        if trained.zoned:
            fault = "no UTC offset, and training's times had one. Add it, such as Z or +09:00"
        raise Refusal("file", f"{where(name, cell, table)} has {fault}.")


def is_number(name: str, intake: Intake) -> bool:
    return intake.predicting and intake.options.types.get(name) == "number"


def with_plain_point(numbers: pa.Array) -> pa.Array:
    """A format's own 1.234 as 1.2340, which unlike the text cannot be taken for a thousand."""
    return pc.replace_substring_regex(numbers, _LOOKS_GROUPED, r"\10")


class KnownCategories:
    """Matches 3.0 with 3 and 7.1 with 007.1, as a program on the way may have respelt them."""

    def __init__(self, values: list[str]) -> None:
        self._values = pa.array(sorted(values, key=len), pa.string())
        self._plain = _plain(self._values)

    def respell(self, cells: pa.Array) -> pa.Array:
        exact = pc.index_in(cells, self._values)
        places = pc.coalesce(exact, pc.index_in(_plain(cells), self._plain))
        return pc.coalesce(self._values.take(places), cells)


def _plain(cells: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(cells, PADDED_NUMBER, r"\1\2\3")
