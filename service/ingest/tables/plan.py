"""Decides how each column is read, and refuses to guess where a guess would change values."""

from dataclasses import dataclass, field
from functools import partial

from service.ingest.intake import Intake, listed, shown
from service.ingest.tables.dates import parse_date
from service.ingest.tables.gaps import CATEGORY_GAP_WORDS
from service.ingest.tables.numbers import parse_number
from service.ingest.tables.raw import Example, RawTable
from service.ingest.tables.survey import Survey
from trainport.manifest import ColumnType, DateOrder
from trainport.refusal import Refusal, suggest

# A few words among numbers are faults. More of them, as in ticket numbers, make it a category.
_FEW_STRAYS = 2
_STRAY_SHARE = 0.02


@dataclass(frozen=True)
class ColumnPlan:
    name: str
    type: ColumnType
    declared: bool
    gap_words: frozenset[str]
    whole: bool = False
    mark: str = "."
    units: frozenset[str] = frozenset({""})
    order: DateOrder = "ymd"
    respelled: dict[str, str] = field(default_factory=dict)


def plan_columns(surveys: dict[str, Survey], table: RawTable, intake: Intake) -> list[ColumnPlan]:
    declared = intake.options.types
    for name in declared:
        if name not in surveys and not intake.predicting:
            raise Refusal("types", f"There is no column {shown(name)}. {suggest(name, surveys)}")
    types = {
        name: declared.get(name) or _infer_type(name, survey, table, intake)
        for name, survey in surveys.items()
        if survey.present or name not in table.unnamed
    }
    marks = {surveys[name].numbers.proven_mark for name in types if types[name] == "number"}
    orders = [surveys[name].dates.best_orders() for name in types if types[name] == "datetime"]
    proven_orders = {best[0] for best in orders if len(best) == 1}
    plans = []
    for name, kind in types.items():
        survey = surveys[name]
        gap_words = _gap_words(name, kind, survey, intake)
        plan = partial(ColumnPlan, name, kind, name in declared, gap_words)
        if kind == "number":
            mark = _decimal_mark(name, survey, marks - {None}, table, intake)
            units = _units(name, survey, intake)
            plans.append(plan(whole=survey.numbers.whole[mark], mark=mark, units=units))
        elif kind == "datetime":
            plans.append(plan(order=_date_order(name, survey, proven_orders, table, intake)))
        else:
            plans.append(
                plan(respelled=_respelled(name, survey, intake) if kind == "category" else {})
            )
    return plans


def _infer_type(name: str, survey: Survey, table: RawTable, intake: Intake) -> ColumnType:
    # At prediction the model does not use a column of unstated type, so nothing in it is a fault.
    if intake.predicting:
        return "text"
    if not survey.present:
        intake.warn("empty_columns", "These columns have no values", shown(name))
    numbers, dates = survey.numbers.count(), survey.dates.count()
    fitting = max(numbers, dates)
    strays = survey.filled - fitting
    if fitting > strays and strays <= max(_FEW_STRAYS, _STRAY_SHARE * survey.filled):
        if dates > numbers:
            return "datetime"
        if (code := survey.numbers.code) is None:
            return "number"
        summary = "Kept codes as categories, digit for digit (`types` can make them numbers)"
        intake.warn("codes", summary, where(name, code, table))
        return "category"
    if survey.is_text() and fitting <= strays:
        return "text"
    if max(survey.numbers.units.total(), dates) * 2 >= survey.filled > 0:
        summary = (
            "Columns that mix numbers or dates with other values were read as categories (with "
            "`types` the other values become gaps)"
        )
        others = sorted(each for each in survey.values or () if not _is_bare_value(each))
        such_as = f", such as {listed(others[:3])}" if others else ""
        intake.warn("mixed_columns", summary, f"{shown(name)} has {strays:,} others{such_as}")
    return "category"


def _is_bare_value(text: str) -> bool:
    number = parse_number(text)
    return bool((number and not number.unit) or parse_date(text))


def _gap_words(name: str, kind: ColumnType, survey: Survey, intake: Intake) -> frozenset[str]:
    words = set() if kind == "text" else survey.gap_words
    if kind == "category":
        words = words & CATEGORY_GAP_WORDS
        if (known := intake.request.categories.get(name)) is not None:
            words -= set(known)
        elif name in intake.options.types and not intake.predicting:
            words = set()
        elif survey.holds_short_codes():
            words -= {"NA"}
    if words:
        summary = "Read as gaps (a category or text column named in `types` keeps them)"
        intake.warn("gap_words", summary, f"{listed(sorted(words))} in {shown(name)}")
    return frozenset(words)


def _respelled(name: str, survey: Survey, intake: Intake) -> dict[str, str]:
    """True is true however a program spells it, also between training and prediction."""
    known = intake.request.categories.get(name, ())
    if not survey.is_boolean():
        return {}
    return {value: value.lower() for value in survey.values or () if value not in known}


def _units(name: str, survey: Survey, intake: Intake) -> frozenset[str]:
    units = survey.numbers.main_units()
    if unit := max(units):
        summary = "Read the numbers as written, without their unit"
        intake.warn("units", summary, f"{shown(unit)} in {shown(name)}")
    return units


def _decimal_mark(
    name: str, survey: Survey, elsewhere: set[str | None], table: RawTable, intake: Intake
) -> str:
    cell = survey.numbers.ambiguous
    if cell is None or survey.numbers.proven_mark:
        return survey.numbers.proven_mark or "."
    is_usual_point = "." in cell.text and not table.point_in_doubt
    if is_usual_point and table.typed:
        return "."
    if intake.options.decimal:
        return intake.options.decimal
    if len(elsewhere) == 1 and not (table.typed and elsewhere == {"."}):
        return str(*elsewhere)
    if is_usual_point:
        return "."
    raise Refusal(
        "decimal",
        f"{where(name, cell, table)} has either a decimal mark or a thousands separator, and "
        "nothing in the file tells which. Set `decimal` to '.' or ',', whichever marks decimals.",
    )


def _date_order(
    name: str, survey: Survey, elsewhere: set[DateOrder], table: RawTable, intake: Intake
) -> DateOrder:
    best, cell = survey.dates.best_orders(), survey.dates.dispute()
    if intake.options.date_order in best:
        return intake.options.date_order
    if cell is None:
        return best[0]
    if intake.options.date_order is None and len(elsewhere) == 1 and elsewhere <= set(best):
        return next(iter(elsewhere))
    raise Refusal(
        "date_order",
        f"{where(name, cell, table)} can be more than one date, and nothing in the file tells "
        f"which. Set `date_order` to {' or '.join(best)}.",
    )


def where(name: str, cell: Example, table: RawTable) -> str:
    return f"{shown(cell.text)} (column {shown(name)}, {table.place} {cell.line:,})"
