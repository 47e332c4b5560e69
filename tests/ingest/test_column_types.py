import unicodedata
from datetime import datetime

import numpy as np
import pytest
from pydantic import ValidationError

from trainport.manifest import ReadOptions
from trainport_service.ingest.formats import delimited
from trainport_service.ingest.tables.raw import cleaned_block, text_array


def table(cells, delimiter=","):
    """The cells as the column `v`, which begins on line 2."""
    return f"k{delimiter}v\n" + "".join(f'7{delimiter}"{cell}"\n' for cell in cells)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "12", "1,000,000"], [1234.5, 12, 1e6]),
        (["1.234,5", "12", "1.000"], [1234.5, 12, 1000]),
        (["1 234,5", "1'000"], [1234.5, 1000]),
        (["$1,200.50", "-$3", "4"], [1200.5, -3, 4]),
        (["(3.5)", "4-", "\u22125", "+6", "\uff17"], [-3.5, -4, -5, 6, 7]),
        (["12 %", "7.5%"], [12, 7.5]),
        (["3 kg", "4kg"], [3, 4]),
        (["1e3", ".5"], [1000, 0.5]),
        (["1", "NA", "?", "", "None", "nan", "#DIV/0!", "2"], [1, *[None] * 6, 2]),
        (["1", "inf", "2"], [1, None, 2]),
        (["9007199254740993", "2.0"], [9007199254740993, 2]),
    ],
)
def test_numbers_are_read_as_people_write_them(read, cells, values):
    stored = read(table(cells))
    assert (stored.types["v"], stored.cells["v"]) == ("number", values)


def test_a_number_with_two_meanings_is_refused_unless_something_settles_it(read, refusal):
    content = table(["5", "1.234"], ";")
    assert refusal(content).startswith("decimal: '1.234' (column 'v', line 3)")
    assert read(content, decimal=",").cells["v"] == [5, 1234]
    assert read(content, decimal=".").cells["v"] == [5, 1.234]
    assert read(content.replace("7;", "7,5;")).cells["v"] == [5, 1234]
    assert read(table(["5", "1.234"])).cells["v"] == [5, 1.234]
    assert refusal(table(["5", "1,234"])).startswith("decimal:")


@pytest.mark.parametrize("stray", ["abc", "2,5", "3 kg"])
def test_a_stray_cell_among_numbers_is_named_and_can_be_made_missing(read, refusal, stray):
    content = table(["1.5", "2.5", stray, "4.5"])
    assert f"'{stray}' (column 'v', line 4)" in refusal(content)
    stored = read(content, types="v:number")
    assert stored.cells["v"] == [1.5, 2.5, None, 4.5]
    assert stray in stored.warnings["unfit_cells"]
    assert read(content, missing=[stray]).cells["v"] == [1.5, 2.5, None, 4.5]


def test_types_are_decided_from_all_rows(read, refusal, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS", 1)
    many = ["1"] * 5000
    assert read(table([*many, "0.5"])).cells["v"][-2:] == [1.0, 0.5]
    assert read(table([*many, "007"])).cells["v"][-2:] == ["1", "007"]
    assert read(table(["1,234", *many, "0,5"])).cells["v"][0] == 1.234
    assert read(table([*[""] * 9000, "word"])).types["v"] == "category"
    assert "line 5,002" in refusal(table([*many, "oops"]))


def test_numbers_become_categories_only_with_a_warning(read):
    stored = read(table(["0", "1", "2", "3+"] * 5))
    assert stored.types["v"] == "category"
    assert "'3+'" in stored.warnings["mixed_columns"]


@pytest.mark.parametrize(
    "cells",
    [
        ["01234", "90210"],
        ["123456789012345678901234", "5"],
        ["007.1", "250.0", "401.9"],
        ["01,5", "10,10", "10,1"],
    ],
)
def test_codes_keep_every_digit(read, cells):
    stored = read(table(cells))
    assert (stored.types["v"], stored.cells["v"]) == ("category", cells)
    assert cells[0] in stored.warnings["codes"]


def test_na_is_missing_unless_it_can_be_a_value(read):
    assert read(table(["male", "NA", "?", "None"])).cells["v"] == ["male", None, None, "None"]
    assert read(table(["EU", "NA", "APAC"])).cells["v"] == ["EU", "NA", "APAC"]
    assert read(table(["male", "NA"]), types="v:category").cells["v"] == ["male", "NA"]
    assert read(table(["what a fine film", "a waste of time", "NA"])).cells["v"][-1] == "NA"


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([f"this is review {n} of many" for n in range(30)], "text"),
        ([f"第{n}次点这家店味道很好" for n in range(30)], "text"),
        (["Some college, no degree", "High school or less"] * 15, "category"),
        (["北京市朝阳区", "上海市浦东新区"] * 15, "category"),
        (["1.2.3", "1.2.10"], "category"),
    ],
)
def test_text_is_told_from_categories(read, cells, kind):
    assert read(table(cells)).types["v"] == kind


def test_booleans_and_accents_have_one_spelling(read):
    assert read(table(["TRUE", "False", "true"])).cells["v"] == ["true", "false", "true"]
    assert read(table(["caf\xe9", "cafe\u0301 "])).manifest.column("v").values == ["caf\xe9"]
    assert "'OSLO' and 'Oslo'" in read(table(["Oslo", "OSLO"])).warnings["similar_categories"]


def test_every_character_gets_its_one_spelling():
    characters = [chr(n) for n in range(0xA1, 0x30000) if not 0xD800 <= n <= 0xDFFF]
    spellings = characters + [unicodedata.normalize("NFD", each) for each in characters]
    cells = [f"a{each}z" for each in spellings]
    block = cleaned_block(np.arange(len(cells)), {"v": text_array(cells)})
    assert block.cells["v"].to_pylist() == [unicodedata.normalize("NFC", cell) for cell in cells]


@pytest.mark.parametrize(
    "cell",
    [
        "2024-03-25T14:30:00",
        "2024-03-25T14:30:00Z",
        "2024-03-25 20:00:00 +0530",
        "25/03/2024 14:30",
        "3/25/24 2:30 PM",
        "25.03.2024 14:30:00",
        "March 25th, 2024 14:30",
        "25-Mar-24 14:30",
        "2024年3月25日 14:30",
    ],
)
def test_times_are_read_as_people_write_them(read, cell):
    assert read(table([cell, "NaT"])).cells["v"] == [datetime(2024, 3, 25, 14, 30), None]


@pytest.mark.parametrize(
    "cells", [["08:15", "17:40"], ["8:15 AM", "5:40 pm"], ["17:15:00+09:00", "02:40:00+09:00"]]
)
def test_times_of_day_are_times(read, cells):
    stored = read(table([*cells, "NA"]))
    assert stored.cells["v"] == [datetime(1970, 1, 1, 8, 15), datetime(1970, 1, 1, 17, 40), None]
    assert (stored.types["v"], stored.manifest.format_version) == ("datetime", 2)
    assert stored.manifest.column("v").spelling.time_of_day


@pytest.mark.parametrize("cells", [["25:10", "41:05", "38:59"], ["08:00-12:00", "12:00-17:00"]])
def test_durations_and_spans_are_no_times_of_day(read, cells):
    stored = read(table(cells))
    assert (stored.cells["v"], stored.manifest.format_version) == (cells, 1)


def test_times_with_and_without_an_offset_in_one_column_are_named(read):
    stored = read(table(["2024-03-01T08:00+09:00", "2024-03-01 08:00"]))
    assert "'2024-03-01 08:00' (column 'v', line 3)" in stored.warnings["mixed_offsets"]


def test_a_date_with_two_meanings_is_refused_unless_something_settles_it(read, refusal):
    cells = ["01/01/2024", "01/02/2024"]
    assert refusal(table(cells)).startswith("date_order: '01/02/2024' (column 'v', line 3)")
    assert read(table(cells), date_order="mdy").cells["v"][1] == datetime(2024, 1, 2)
    assert read(table([*cells, "13/02/2024"])).cells["v"][1] == datetime(2024, 2, 1)
    assert "'2024-02-30'" in refusal(table(["2024-01-01", "2024-02-30", "2024-03-01"]))


def test_the_manifest_counts_values_and_missing_ones(read):
    column = read(table(["10", "1", "2.0", "", "1"])).manifest.column("v")
    assert (column.values, column.counts) == ([1, 2, 10], [2, 1, 1])
    assert (column.missing, column.distinct, column.whole) == (1, 3, True)
    many = read(table(range(10_001))).manifest.column("v")
    assert (many.values, many.distinct) == (None, 10_001)


def test_columns_that_only_name_the_rows_are_marked(read):
    rows = [f"{n},{n * 7 + 90},x{n},{n * n},{1990 + n},{n % 5}" for n in range(30)]
    columns = read("\n".join(["n,PassengerId,code,price,year,user_id", *rows])).manifest.columns
    assert [column.name for column in columns if column.identifier] == ["n", "PassengerId", "code"]


def test_types_that_cannot_hold_are_refused(refusal):
    assert "Did you mean 'v'?" in refusal(table(["a", "b"]), types="V:text")
    assert "'a' (column 'v', line 2)" in refusal(table(["a", "b"]), types="v:number")


def test_options_are_the_same_from_a_form_as_from_json():
    form = ReadOptions(columns='a,"b, c"', types="a:text, b:c:number", delimiter="tab")
    types = {"a": "text", "b:c": "number"}
    assert form == ReadOptions(columns=["a", "b, c"], types=types, delimiter="\t")
    assert ReadOptions(types='{"a": "text"}').types == {"a": "text"}


@pytest.mark.parametrize(
    "options", [{"types": "a"}, {"types": "{"}, {"delimiter": ";;"}, {"encoding": "zip"}, {"x": 1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValidationError):
        ReadOptions(**options)


@pytest.mark.parametrize("flaw", ["", "{0}"], ids=["a missing value", "a repeat"])
@pytest.mark.parametrize(("name", "form"), [("id", "{0}00"), ("v", "{0}"), ("v", "p-{0}x")])
def test_ids_are_still_ids_with_a_flaw(read, name, form, flaw):
    cells = [form.format(n) for n in range(1, 51)]
    cells[20] = flaw.format(cells[19])
    stored = read(table(cells).replace("k,v", f"k,{name}"))
    assert [column.identifier for column in stored.manifest.columns] == [False, True]


@pytest.mark.parametrize("cells", [["1.1", "1.9", "1.10"], ["250.0", "NA", "250.00"]])
def test_codes_that_are_one_number_are_named_and_can_be_kept_apart(read, cells):
    warning = read(table(cells)).warnings["same_number"]
    assert f"{cells[0]!r} and {cells[2]!r} (column 'v', line 4)" in warning
    kept = read(table(cells), types="v:category")
    assert (kept.cells["v"], kept.warnings) == (cells, {})
    asked = read(table(cells), purpose="prediction", types="v:category", categories={"v": cells})
    assert asked.cells["v"] == cells
    assert read(table(["1.10", "1.25", "2", "2.0", "10", "1"])).warnings == {}
