import io
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.uploads import to_xlsx
from trainport.manifest import Spelling

TRAINED = {
    "purpose": "prediction",
    "column_names": ["zip", "size"],
    "types": {"zip": "category", "size": "number", "label": "category"},
}


def test_one_row_is_read_with_the_trainings_types(read):
    expected = {"zip": ["90210"], "size": [3.5]}
    assert read("zip,size\n90210,3.5\n", **TRAINED).cells == expected
    assert read("Size;ZIP\n3,5;90210\n", **TRAINED).cells == expected
    assert read('{"zip": 90210, "size": "3.5"}', **TRAINED).cells == expected
    assert read("90210,3.5\n", **TRAINED).cells == expected


def test_a_cell_that_does_not_fit_is_refused_by_row_and_value(refusal):
    assert "'big' (column 'size', line 3)" in refusal("zip,size\n1,2\n1,big\n", **TRAINED)


def test_columns_that_training_lacked_are_kept_as_they_are(read):
    stored = read("ref,zip,size\n007,1,NA\n1.50,2,\n01/02/2024,3,1\n", **TRAINED)
    assert stored.cells["ref"] == ["007", "1.50", "01/02/2024"]
    assert stored.cells["size"] == [None, None, 1]


def test_na_means_what_it_meant_in_training(read):
    content = "zip,size\nNA,1\n"
    assert read(content, categories={"zip": ["EU", "NA"]}, **TRAINED).cells["zip"] == ["NA"]
    assert read(content, categories={"zip": ["EU"]}, **TRAINED).cells["zip"] == [None]


def test_no_row_is_dropped_silently(read):
    assert read('{"size": 1}\n{}\n{"size": null}\n', **TRAINED).cells == {"size": [1, None, None]}
    assert read("size\n1\n\n3\n\n", **TRAINED).cells == {"size": [1, None, 3]}
    assert read("zip,size\n1,1\n,\n3,3\n", **TRAINED).cells["size"] == [1, None, 3]
    assert read("zip,size\n1,1\n#2,\n", **TRAINED).manifest.rows == 2


@pytest.fixture
def trained_on(read):
    """The settings with which rows are read for a model that was trained on this text."""

    def settings(content):
        columns = read(content).manifest.columns
        return {
            "purpose": "prediction",
            "column_names": [column.name for column in columns],
            "types": {column.name: column.type for column in columns},
            "spellings": {column.name: column.spelling for column in columns if column.spelling},
        }

    return settings


def test_a_number_with_two_meanings_has_the_trainings(read, refusal, trained_on):
    german, english = trained_on("k;v\n1;1.234,5\n2;7\n"), trained_on('k,v\n1,"1,234.5"\n2,7\n')
    assert read("k;v\n1;1.500\n", **german).cells["v"] == [1500]
    assert read('k,v\n1,"1,500"\n', **english).cells["v"] == [1500]
    assert read('{"k": 1, "v": 1.500}', **german).cells["v"] == [1.5]
    assert "set `decimal`" in refusal("k;v\n1;1.500\n2;2.25\n", **german)
    assert read("k;v\n1;1.500\n2;2.25\n", decimal=".", **german).cells["v"] == [1.5, 2.25]


def test_a_date_with_two_meanings_has_the_trainings(read, refusal, trained_on):
    for first, expected in (("25/03", datetime(2024, 2, 1)), ("03/25", datetime(2024, 1, 2))):
        trained = trained_on(f"k,v\n1,{first}/2024\n2,01/01/2024\n")
        assert read("k,v\n1,01/02/2024\n", **trained).cells["v"] == [expected]
    assert "order was mdy" in refusal("k,v\n1,01/02/2024\n2,25/03/2024\n", **trained)


def test_another_unit_is_refused(read, refusal, trained_on):
    trained = trained_on("k,v\n1,3 kg\n2,4 kg\n")
    assert read("k,v\n1,5 kg\n2,6\n", **trained).cells["v"] == [5, 6]
    assert "were in 'kg'" in refusal("k,v\n1,500 g\n", **trained)


def sheet(*values, shown_as="0%"):
    return to_xlsx([{"k": 7, "v": value} for value in values], v=shown_as)


@pytest.mark.parametrize("shown_as", ["0%", "0.00%;[Red]-0.00%"])
def test_a_percentage_is_the_same_in_a_workbook_and_in_text(read, trained_on, shown_as):
    book, text = sheet(0.2, 0.07, 1, shown_as=shown_as), "k,v\n7,20%\n7,7%\n7,100%\n"
    for training in (book, text):
        assert read(training).cells["v"] == [20, 7, 100]
        for rows in (book, text):
            assert read(rows, **trained_on(training)).cells["v"] == [20, 7, 100]
        assert read('{"k": 7, "v": "20%"}', **trained_on(training)).cells["v"] == [20]


def test_a_bare_number_is_a_percentage_as_the_trainings_file_kept_them(read, trained_on):
    assert read('{"k": 7, "v": 0.2}', **trained_on(sheet(0.1, 0.3))).cells["v"] == [20]
    assert read('{"k": 7, "v": 20}', **trained_on("k,v\n7,10%\n7,30%\n")).cells["v"] == [20]
    assert read(sheet(0.2), **trained_on("k,v\n7,0.1\n7,0.3\n")).cells["v"] == [0.2]
    assert read(sheet(20, 30, shown_as='0"%"')).cells["v"] == [20, 30]


@pytest.mark.parametrize(
    ("plain", "zoned"),
    [
        ("2024-03-01 08:00", "2024-03-01T08:00+09:00"),
        ("25-03-2024", "25/03/2024 8:00 PM GMT-0500"),
        ("08:00", "08:00Z"),
    ],
)
def test_times_with_and_without_an_offset_do_not_stand_in_for_each_other(
    read, refusal, trained_on, plain, zoned
):
    for trained, other in ((plain, zoned), (zoned, plain)):
        settings = trained_on(f"k,v\n1,{trained}\n2,{trained}\n")
        assert read(f"k,v\n1,{trained}\n", **settings).cells["v"][0] is not None
        message = refusal(f"k,v\n1,{trained}\n2,{other}\n", **settings)
        assert "(column 'v', line 3)" in message
        assert "UTC offset" in message


def test_parquets_time_zone_counts_as_an_offset(refusal, trained_on):
    file = io.BytesIO()
    pq.write_table(pa.table({"k": [1, 2], "v": [datetime(2024, 3, 1, tzinfo=UTC)] * 2}), file)
    assert "no UTC offset" in refusal("k,v\n1,2024-03-01 08:00\n", **trained_on(file.getvalue()))


def test_a_time_of_day_and_a_date_do_not_stand_in_for_each_other(refusal, trained_on):
    times, dates = "k,v\n1,08:15\n2,17:40\n", "k,v\n1,2024-03-01\n2,2024-03-02\n"
    assert "is not a time of day" in refusal(dates, **trained_on(times))
    assert "is not a date" in refusal(times, **trained_on(dates))


def test_a_model_of_the_first_release_gets_its_rows_as_it_did(read):
    stored = '{"decimal": ".", "semicolons": false, "unit": "", "date_order": null}'
    old = {"purpose": "prediction", "spellings": {"v": Spelling.model_validate_json(stored)}}
    assert read(sheet(0.2), types={"v": "number"}, **old).cells["v"] == [0.2]
    assert read("k,v\n1,007.1\n", types={"v": "number"}, **old).cells["v"] == [7.1]
    assert read("k,v\n1,08:15\n", types={"v": "category"}, **old).cells["v"] == ["08:15"]
    times = read("k,v\n1,2024-03-01 08:00\n2,2024-03-01T17:00+09\n", types={"v": "datetime"}, **old)
    assert times.cells["v"] == [datetime(2024, 3, 1, 8)] * 2


def test_a_code_finds_its_category_though_json_made_it_a_number(read):
    known = {"zip": ["007.1", "250.0"]}
    stored = read('{"zip": 7.1}\n{"zip": 250}\n{"zip": 7.10}', categories=known, **TRAINED)
    assert stored.cells["zip"] == ["007.1", "250.0", "7.10"]


def test_a_whole_number_finds_its_category_however_it_is_written(read):
    known = {"zip": ["3", "01234", "7.0"]}
    stored = read("zip,size\n3.0,1\n1234,1\n7,1\n3.5,1\n", categories=known, **TRAINED)
    assert stored.cells["zip"] == ["3", "01234", "7.0", "3.5"]


def test_a_key_that_is_misspelt_in_one_row_is_no_missing_value(refusal):
    message = refusal('{"zip": 1, "size": 1}\n{"zip": 1, "szie": 2}\n', **TRAINED)
    assert "line 2 has 'szie' but no 'size'" in message
