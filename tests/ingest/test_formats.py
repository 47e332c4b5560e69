import gzip
import hashlib
import io
import json
import pickle
from datetime import UTC, date, datetime

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from trainport_service.ingest.formats import json_rows

CSV = "zip,price,n,day,ok\n01234,1.234,3,2024-01-02,true\n90210,,4,2024-02-03,false\n"
NAMES = ["zip", "price", "n", "day", "ok"]
ROWS = [["01234", 1.234, 3, date(2024, 1, 2), True], ["90210", None, 4, date(2024, 2, 3), False]]
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]


def saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def parquet(table):
    return saved(lambda file: pq.write_table(table, file))


def npz(**arrays):
    return saved(lambda file: np.savez_compressed(file, **arrays))


FORMATS = {
    "csv": CSV.encode(),
    "xlsx": saved(workbook(data=[["Report"], [], NAMES, *ROWS]).save),
    "parquet": parquet(pa.Table.from_pylist(RECORDS)),
    "json lines": "\n".join(json.dumps(record, default=str) for record in RECORDS).encode(),
    "json array": json.dumps(RECORDS, default=str, indent=2).encode("utf-16"),
    "wrapped json": json.dumps({"total": 2, "data": RECORDS}, default=str).encode(),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_table_packed_or_not(read, zipped, name):
    expected, content = read(CSV), FORMATS[name]
    in_zip = zipped({"a/table": content, "a/README.md": "hello", "__MACOSX/._table": "junk"})
    for upload in (content, gzip.compress(content), in_zip):
        stored = read(upload)
        assert stored.cells == expected.cells
        assert stored.manifest.columns == expected.manifest.columns


@pytest.mark.parametrize("name", ["xlsx", "parquet", "json array"])
def test_half_a_file_is_refused(refusal, name):
    content = FORMATS[name]
    assert "cut short" in refusal(content[: len(content) - 2 if "json" in name else 1000])
    assert "cut short" in refusal(gzip.compress(content)[:-20])


def test_the_manifest_has_the_hash_of_every_stored_file(read):
    stored = read(CSV)
    content = (stored.folder / "data.parquet").read_bytes()
    assert stored.manifest.files["data.parquet"].sha256 == hashlib.sha256(content).hexdigest()
    assert stored.manifest.size_bytes == len(content)
    kinds = [pa.string(), pa.float64(), pa.int64(), pa.timestamp("us"), pa.string()]
    assert pq.read_schema(stored.folder / "data.parquet").types == kinds


def test_the_sheet_with_the_data_is_chosen_and_another_can_be(read, refusal):
    sheets = {"notes": [["Read me"]], "data": [NAMES, *ROWS], "more": [["a"], [1], [2]]}
    content = saved(workbook(**sheets).save)
    assert "'data' and not 'notes', 'more'" in read(content).warnings["sheet_chosen"]
    assert read(content, sheet="more").cells == {"a": [1, 2]}
    assert "Did you mean 'more'?" in refusal(content, sheet="mor")


def test_a_workbook_keeps_the_zeros_that_it_shows(read):
    book = workbook(data=[["zip"], [1234], [90210]])
    book["data"]["A2"].number_format = "00000"
    assert read(saved(book.save)).cells == {"zip": ["01234", "90210"]}


def test_a_workbook_keeps_the_zeros_of_a_code_with_a_point(read):
    book = workbook(data=[["code"], [7.1], [250], [401.9]])
    for cell in book["data"]["A"][1:]:
        cell.number_format = "000.0"
    assert read(saved(book.save)).cells == {"code": ["007.1", "250.0", "401.9"]}


def merged(rows, *ranges):
    book = workbook(data=rows)
    for cells in ranges:
        book["data"].merge_cells(cells)
    return saved(book.save)


def test_every_row_of_a_merged_cell_has_its_value(read):
    rows = [[None if n % 10 else f"region {n // 10}", n] for n in range(120)]
    ranges = [f"A{top}:A{top + 9}" for top in range(2, 122, 10)]
    stored = read(merged([["region", "n"], *rows], *ranges))
    assert stored.cells["region"] == [f"region {n // 10}" for n in range(120)]


def test_cells_merged_across_are_filled_but_titles_totals_and_notes_are_not(read):
    rows = [
        ["Prices"],
        ["shop", "Price"],
        [None, "May", "June"],
        ["a", 1, 2],
        ["b", 5],
        ["c"],
        ["d", 7, None],
        *[["e", 8, 9]] * 6,
        ["Total", None, 12],
        ["Source: the shops"],
    ]
    stored = read(merged(rows, "A1:C1", "A2:A3", "B2:C2", "B5:C6", "A14:B14", "A15:C15"))
    assert stored.cells == {
        "shop": list("abcdeeeeee"),
        "May": [1, 5, 5, 7, *[8] * 6],
        "June": [2, 5, 5, None, *[9] * 6],
    }


def test_arrows_json_reader_would_refuse_what_users_send(read):
    for content in ('{"a": 1}\n{"a": "2"}\n', '[{"a": 1}, {"a": 2}]'):
        with pytest.raises(pa.ArrowInvalid):
            pyarrow.json.read_json(io.BytesIO(content.encode()))
        assert read(content).cells == {"a": [1, 2]}


def test_parquet_types_are_brought_to_the_stored_ones(read):
    moment = datetime(2024, 1, 2, 3, tzinfo=UTC)
    columns = {
        "small": pa.array([0.1, float("nan")], pa.float32()),
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "at": pa.array([moment, None], pa.timestamp("ns", "Asia/Tokyo")),
        "user": [{"age": 3}, {"age": 4}],
        "tags": [[1, 3], []],
        "vector": [[0.5], [1.5]],
    }
    stored = read(parquet(pa.table(columns)))
    at = [datetime(2024, 1, 2, 3), None]
    plain = {"small": [0.1, None], "kind": ["a", "b"], "at": at, "user.age": [3, 4]}
    assert stored.cells == plain | {"tags": ['["1", "3"]', "[]"]}
    assert "'vector'" in stored.warnings["nested_values"]


def test_json_keys_may_come_late_and_values_in_any_type(read, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK_CELLS", 1)
    monkeypatch.setattr(json_rows, "_CHUNK_CHARACTERS", 3)
    stored = read('{"a": 1}\n{"a": "2", "b": {"c": "x\\ud83d"}}\n{"a": NaN, "d": [1.5]}\n')
    assert stored.cells == {"a": [1, 2, None], "b.c": [None, "x?", None]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b\n1,2\n", "only one row"),
        ('{"a": 1}\n{"a": 2,,}\n', "line 2 is not valid JSON"),
        ("[[1, 2], [3, 4]]", "must be an object"),
        ('{"a":' * 5000 + "1" + "}" * 5000, "nested"),
        (pickle.dumps([1, 2]), "pickle"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", ".xls"),
        ("<!DOCTYPE html><html>Not found</html>", "web page"),
        (bytes(range(256)) * 9, "no known format"),
        ("a," * 10_001 + "\n", "10,000 columns"),
        ("a,b\n1,x\n2," + "y" * (2**20 + 1) + "\n", "that a cell may have"),
        (gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"a")))), "packed more than"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_is_refused_with_the_cause(refusal, content, cause):
    assert cause in refusal(content)


def test_an_archive_with_several_tables_is_refused_by_their_names(refusal, zipped):
    assert "'train.csv', 'test.csv'" in refusal(zipped({"train.csv": CSV, "test.csv": CSV}))


def test_a_file_that_expands_a_thousandfold_is_refused(refusal, zipped):
    zeros = bytes(40 * 2**20)
    assert "200 times" in refusal(gzip.compress(zeros))
    assert "200 times" in refusal(zipped({"cats/1.png": zeros}))


def test_arrays_are_stored_in_c_order_and_native_byte_order(read):
    x = np.asfortranarray(np.arange(24, dtype=">f4").reshape(4, 2, 3))
    stored = read(npz(X=x, y=np.array([[-1.0], [1], [1], [1]])))
    loaded = np.load(stored.folder / "x.npy")
    assert (loaded.flags.c_contiguous, loaded.dtype.isnative) == (True, True)
    assert loaded.tolist() == x.tolist()
    assert np.load(stored.folder / "y.npy").tolist() == [-1, 1, 1, 1]
    facts = stored.manifest.arrays
    assert (facts.x_shape, facts.x_dtype, facts.y_shape) == ([4, 2, 3], "float32", [4])
    assert (facts.y.values, facts.y.counts) == ([-1, 1], [1, 3])


@pytest.mark.parametrize(
    ("y", "values"),
    [(["b", "a"], ["a", "b"]), ([True, False], [0, 1]), (np.float16([0.5, 1]), None)],
)
def test_labels_of_arrays_may_have_any_plain_type(read, y, values):
    assert read(npz(x=np.eye(2), y=y)).manifest.arrays.y.values == values


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": [[1.0], [2.0], [np.inf]], "y": [0, 1, 0]}, "x[2] holds inf"),
        ({"x": [[1], [2]], "y": [0]}, "x has 2 rows and y 1"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "never unpickled"),
        ({"x_train": [1], "y": [0]}, "'x_train', 'y' but no x"),
        ({"x": np.zeros((0, 3)), "y": []}, "no rows"),
    ],
)
def test_arrays_that_cannot_be_trained_on_are_refused(refusal, arrays, cause):
    assert cause in refusal(npz(**arrays))


def test_prediction_needs_only_x(read):
    stored = read(npz(x=np.eye(3)[:1]), purpose="prediction")
    assert (stored.manifest.rows, list(stored.manifest.files)) == (1, ["x.npy"])
