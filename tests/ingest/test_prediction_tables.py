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
