"""Decides how each column is read, and refuses to guess where a guess would change values."""

import re
from dataclasses import dataclass, field, replace

from trainport.manifest import ColumnType, DateOrder, DecimalMark, Spelling
from trainport.refusal import Refusal, suggest
from trainport_service.ingest.intake import Intake, listed, shown
from trainport_service.ingest.tables import as_trained
from trainport_service.ingest.tables.dates import parse_date, parse_time_of_day
from trainport_service.ingest.tables.missing import CATEGORY_MISSING_WORDS
from trainport_service.ingest.tables.numbers import parse_number
from trainport_service.ingest.tables.raw import RawTable, where
from trainport_service.ingest.tables.survey import Survey

# A few words among numbers are faults. More of them, as in ticket numbers, make it a category.
_FEW_STRAYS = 2
_STRAY_SHARE = 0.02
_DURATION_OR_MONTH = re.compile(
    r"\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?"
    r"|(19|20)\d\d[-/](0?[1-9]|1[0-2])|(0?[1-9]|1[0-2])/(19|20)\d\d"
)


@dataclass(frozen=True)
class ColumnPlan:
    name: str
    type: ColumnType
    declared: bool
    missing_words: frozenset[str]
    whole: bool = False
    units: frozenset[str] = frozenset({""})
    order: DateOrder = "ymd"
    respelled: dict[str, str] = field(default_factory=dict)
    spelling: Spelling = field(default_factory=Spelling)

    @property
    def changes_cells(self) -> bool:
        return self.type in ("number", "datetime") or bool(self.missing_words or self.respelled)


def plan_columns(
    surveys: dict[str, Survey], texts: set[str], table: RawTable, intake: Intake
) -> list[ColumnPlan]:
    """`texts` are the columns that are text whatever they hold."""
    declared: dict[str, ColumnType] = intake.options.types | dict.fromkeys(
        texts & surveys.keys(), "text"
    )
    for name in declared:
        if name not in surveys and not intake.predicting:
            raise Refusal("types", f"There is no column {shown(name)}. {suggest(name, surveys)}")
    types = {
        name: declared.get(name) or _infer_type(name, survey, table, intake)
        for name, survey in surveys.items()
        if survey.present or name not in table.unnamed
    }
    numbers = [surveys[name].numbers for name in types if types[name] == "number"]
    marks = {each.proven_mark for each in numbers if each.proven_mark}
    orders = [surveys[name].dates.best_orders() for name in types if types[name] == "datetime"]
    proven_orders = {best[0] for best in orders if len(best) == 1}
    plans = []
    for name, kind in types.items():
        survey = surveys[name]
        plan = ColumnPlan(name, kind, name in declared, _missing_words(name, kind, survey, intake))
        if kind == "number":
            mark = as_trained.decimal_mark(name, surveys, table, intake)
            mark = mark or _decimal_mark(name, survey, marks, table, intake)
            units, fractions = _units(name, survey, table, intake)
            spelling = Spelling(
                decimal=mark,
                semicolons=table.point_in_doubt and not table.typed,
                unit=max(units),
                fractions=fractions,
            )
            whole = survey.numbers.whole[mark or "."]
            plan = replace(plan, whole=whole, units=units, spelling=spelling)
        elif kind == "datetime":
            order = as_trained.date_order(name, surveys, table, intake)
            order = order or _date_order(name, survey, proven_orders, table, intake)
            spelling = Spelling(
                date_order=order,
                time_of_day=_is_time_of_day(name, survey, intake),
                zoned=_zoned(name, survey, table, intake),
            )
            plan = replace(plan, order=order or survey.dates.best_orders()[0], spelling=spelling)
        elif kind == "category":
            plan = replace(plan, respelled=_respelled(name, survey, intake))
        plans.append(plan)
    return plans


def _infer_type(name: str, survey: Survey, table: RawTable, intake: Intake) -> ColumnType:
    # At prediction the model does not use a column of unstated type, so nothing in it is a fault.
    if intake.predicting:
        return "text"
    if not survey.present:
        intake.warn("empty_columns", "These columns have no values", shown(name))
    numbers, dates = survey.numbers.count(), max(survey.dates.count(), survey.dates.times_of_day)
    fitting = max(numbers, dates)
    strays = survey.filled - fitting
    if fitting > strays and strays <= max(_FEW_STRAYS, _STRAY_SHARE * survey.filled):
        if dates > numbers:
            return "datetime"
        if (code := survey.numbers.code) is None:
            if twin := survey.numbers.twin:
                summary = (
                    "Read as the same number, though written differently (if they are codes, "
                    "`types` can make them categories)"
                )
                example = f"{shown(twin.text[:-1])} and {where(name, twin, table)}"
                intake.warn("same_number", summary, example)
            return "number"
        summary = "Kept codes as categories, digit for digit (`types` can make them numbers)"
        intake.warn("codes", summary, where(name, code, table))
        return "category"
    if survey.is_text() and fitting <= strays:
        return "text"
    if max(survey.numbers.units.total(), dates) * 2 >= survey.filled > 0:
        summary = (
            "Columns that mix numbers or dates with other values were read as categories (with "
            "`types` the other values become missing values)"
        )
        others = sorted(each for each in survey.values or () if not _is_bare_value(each))
        such_as = f", such as {listed(others[:3])}" if others else ""
        intake.warn("mixed_columns", summary, f"{shown(name)} has {strays:,} others{such_as}")
    elif survey.first_cells and all(map(_DURATION_OR_MONTH.fullmatch, survey.first_cells)):
        summary = (
            "Durations and months were read as categories, which have no order (write them as "
            "numbers or whole dates to keep it)"
        )
        intake.warn("partial_times", summary, f"{shown(survey.first_cells[0])} in {shown(name)}")
    return "category"


def _is_bare_value(text: str) -> bool:
    number = parse_number(text)
    return bool((number and not number.unit) or parse_date(text) or parse_time_of_day(text))


def _missing_words(name: str, kind: ColumnType, survey: Survey, intake: Intake) -> frozenset[str]:
    words = set() if kind == "text" else survey.missing_words
    if kind == "category":
        words = words & CATEGORY_MISSING_WORDS
        if (known := intake.request.categories.get(name)) is not None:
            words = {word for word in words if word not in known}
        elif name in intake.options.types and not intake.predicting:
            words = set()
        elif survey.holds_short_codes():
            words -= {"NA"}
    if words:
        summary = "Read as missing values (a category or text column named in `types` keeps them)"
        intake.warn("gap_words", summary, f"{listed(sorted(words))} in {shown(name)}")
    return frozenset(words)


def _respelled(name: str, survey: Survey, intake: Intake) -> dict[str, str]:
    """True is true however a program spells it, also between training and prediction."""
    known = intake.request.categories.get(name, ())
    if not survey.is_boolean():
        return {}
    return {value: value.lower() for value in survey.values or () if value not in known}


def _units(
    name: str, survey: Survey, table: RawTable, intake: Intake
) -> tuple[frozenset[str], bool]:
    """The units that a cell may have, and whether one without is the fraction of a percentage."""
    shown_as_percent = name in table.percent_columns
    if trained := intake.request.spellings.get(name):
        fractions = trained.unit == "%" and (shown_as_percent or bool(trained.fractions))
        return frozenset({"", trained.unit}), fractions
    units = survey.numbers.main_units()
    if fractions := shown_as_percent and units <= {"", "%"} and not intake.predicting:
        units = frozenset({"", "%"})
    if unit := max(units):
        summary = "Read the numbers as they are shown, without their unit"
        intake.warn("units", summary, f"{shown(unit)} in {shown(name)}")
    return units, fractions


def _is_time_of_day(name: str, survey: Survey, intake: Intake) -> bool:
    if trained := intake.request.spellings.get(name):
        return trained.time_of_day
    if found := survey.dates.times_of_day > survey.dates.count():
        summary = "Read as times of day (`types` can make them categories)"
        intake.warn("times_of_day", summary, shown(name))
    return found


def _zoned(name: str, survey: Survey, table: RawTable, intake: Intake) -> bool | None:
    as_trained.check_offsets(name, survey, table, intake)
    first = survey.dates.first_by_zoned
    if len(first) > 1:
        summary = "Times without a UTC offset, among others with one, were taken to be in UTC"
        intake.warn("mixed_offsets", summary, where(name, first[False], table))
    return next(iter(first)) if len(first) == 1 else None


def _decimal_mark(
    name: str, survey: Survey, elsewhere: set[DecimalMark], table: RawTable, intake: Intake
) -> DecimalMark | None:
    """None if nothing tells it, and no cell depends on it."""
    cell = survey.numbers.ambiguous
    if survey.numbers.proven_mark:
        return survey.numbers.proven_mark
    is_usual_point = cell and "." in cell.text and not table.point_in_doubt
    if is_usual_point and table.typed:
        return "."
    if intake.options.decimal:
        return intake.options.decimal
    if len(elsewhere) == 1 and not (table.typed and elsewhere == {"."}):
        return next(iter(elsewhere))
    if cell is None:
        return None
    if is_usual_point:
        return "."
    raise Refusal(
        "decimal",
        f"{where(name, cell, table)} has either a decimal mark or a thousands separator, and "
        "nothing in the file tells which. Set `decimal` to '.' or ',', whichever marks decimals.",
    )


def _date_order(
    name: str, survey: Survey, elsewhere: set[DateOrder], table: RawTable, intake: Intake
) -> DateOrder | None:
    """None if nothing tells it, and no cell depends on it."""
    best = survey.dates.best_orders()
    if intake.options.date_order in best:
        return intake.options.date_order
    if len(best) == 1:
        return best[0]
    if intake.options.date_order is None and len(elsewhere) == 1 and elsewhere <= set(best):
        return next(iter(elsewhere))
    if (cell := survey.dates.dispute(set(best))) is None:
        return None
    raise Refusal(
        "date_order",
        f"{where(name, cell, table)} can be more than one date, and nothing in the file tells "
        f"which. Set `date_order` to {' or '.join(best)}.",
    )
