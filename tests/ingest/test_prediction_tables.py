from datetime import datetime

import pytest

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


def test_a_whole_number_finds_its_category_however_it_is_written(read):
    known = {"zip": ["3", "01234", "7.0"]}
    stored = read("zip,size\n3.0,1\n1234,1\n7,1\n3.5,1\n", categories=known, **TRAINED)
    assert stored.cells["zip"] == ["3", "01234", "7.0", "3.5"]


def test_a_key_that_is_misspelt_in_one_row_is_no_gap(refusal):
    message = refusal('{"zip": 1, "size": 1}\n{"zip": 1, "szie": 2}\n', **TRAINED)
    assert "line 2 has 'szie' but no 'size'" in message
