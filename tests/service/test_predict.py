"""What goes to a worker for a prediction, and what comes back to the caller."""

import base64
import csv
import io
import re

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.service.samples import (
    ARRAY_METADATA,
    IMAGE_METADATA,
    TABLE_METADATA,
    TEXT_METADATA,
    npz,
    png,
)
from tests.support.cluster import TINY_JOB
from trainport_service.web.csv_text import csv_text

ANSWER = {"prediction": "a", "probabilities": {"b": 0.25, "a": 0.75}}


@pytest.fixture
def worker(service):
    return service.fake()


@pytest.fixture
def ask(service, worker, meanwhile):
    """Asks a model with this card. Returns the reply's future."""

    def post(metadata, **request):
        path = f"/v1/jobs/{service.trained(worker, metadata)}/predict"
        return meanwhile(service.http.post, path, **request)

    return post


@pytest.fixture
def link(worker):
    return worker.link()


def stored(link, call, name):
    return io.BytesIO(link.content(call, name))


def test_json_rows_keep_their_order_their_gaps_and_their_kept_values(ask, link):
    rows = [{"id": 7, "size": "1.5", "zone": "NA"}, {}, {"size": None, "zone": "", "id": "007"}]
    reply = ask(TABLE_METADATA, json={"inputs": rows, "keep": ["id"]})
    call = link.take()
    assert (call.type, call.keep, link.weights(call)) == (
        "predict",
        ["id"],
        b"weights",
    )
    table = pq.read_table(stored(link, call, "data.parquet")).to_pydict()
    assert (table["size"], table["zone"]) == ([1.5, None, None], ["NA", None, None])
    link.answer(call, [ANSWER | {"kept": {"id": value}} for value in table["id"]])
    data = [ANSWER | {"id": value} for value in (7, None, "007")]
    assert reply.result().json() == {"data": data, "has_more": False}


def test_a_text_model_takes_bare_strings_even_empty_ones(ask, link):
    reply = ask(TEXT_METADATA, json={"inputs": ["", "好看, 1\n2", {"review": "12"}, ""]})
    call = link.take()
    texts = pq.read_table(stored(link, call, "data.parquet"))["review"].to_pylist()
    assert [text or "" for text in texts] == ["", "好看, 1\n2", "12", ""]
    link.answer(call, [ANSWER] * 4)
    assert len(reply.result().json()["data"]) == 4


def test_a_file_gives_csv_that_a_spreadsheet_will_not_run(ask, link):
    reply = ask(
        TABLE_METADATA,
        params={"format": "csv"},
        data={"keep": "note,size", "decimal": ","},
        files={"file": b"note;size;zone\n=1+1;-1,500;EU\n"},
    )
    call = link.take()
    (row,) = pq.read_table(stored(link, call, "data.parquet"), columns=call.keep).to_pylist()
    link.answer(call, [ANSWER | {"kept": row}])
    assert list(csv.reader(io.StringIO(reply.result().text))) == [
        ["note", "size", "prediction", "probability_a", "probability_b"],
        ["'=1+1", "-1.5", "a", "0.75", "0.25"],
    ]


def test_only_text_that_would_run_is_defused():
    safe, unsafe = [-1, "-1", "+1,5", "-.5e-3", "a=b"], ["=1", "@A", "-1+1", " +A", "\tx", "-1\n=1"]
    rows = list(csv.reader(io.StringIO(csv_text([safe, unsafe]))))
    assert rows == [list(map(str, safe)), [f"'{text}" for text in unsafe]]


def test_arrays_arrive_whole_and_a_long_reply_is_strict_json(ask, link):
    rows = [[row, 0.5] for row in range(10_000)]
    reply = ask(ARRAY_METADATA, json={"inputs": rows})
    call = link.take()
    assert np.load(stored(link, call, "x.npy")).tolist() == rows
    link.answer(call, [{"prediction": value} for value in [*range(9_999), float("nan")]])
    assert [row["prediction"] for row in reply.result().json()["data"]] == [*range(9_999), None]


def test_images_come_as_base64_or_data_urls_in_order(ask, link):
    images = [png(shade) for shade in range(12)]
    texts = [base64.b64encode(image).decode() for image in images]
    reply = ask(IMAGE_METADATA, json={"inputs": [f"data:image/png;base64,{texts[0]}", *texts[1:]]})
    call = link.take()
    assert stored(link, call, "images.bin").read() == b"".join(images)
    link.answer(call, [ANSWER | {"file": "made up"}] * 12)
    assert reply.result().json()["data"] == [ANSWER] * 12


def rows(*inputs, **options):
    return {"json": {"inputs": inputs, **options}}


ROW = {"size": 1, "zone": "EU"}
MISFITS = {
    "misspelt column": (
        TABLE_METADATA,
        rows({"sise": 1, "zone": "EU"}),
        "inputs: .*'size'.*'sise'",
    ),
    "unknown keep": (TABLE_METADATA, rows(ROW, keep="zome"), "keep: .*'zone'"),
    "colliding keep": (TABLE_METADATA, rows(ROW, keep=["prediction"]), "keep: .*own"),
    "colliding in csv": (
        TABLE_METADATA,
        rows(ROW, keep="probability_a", format="csv"),
        "keep: .*own",
    ),
    "not an object": (TABLE_METADATA, rows(ROW, [1, "EU"]), 'inputs.1: .*"size"'),
    "list in a cell": (TABLE_METADATA, rows(ROW | {"size": [1]}), "inputs.0: .*one value"),
    "no columns": (TABLE_METADATA, rows({}), "inputs: No row"),
    "no rows": (TABLE_METADATA, rows(), "inputs: .*at least 1"),
    "unknown field": (TABLE_METADATA, {"json": {"input": [ROW]}}, "input: .*'inputs'"),
    "nan": (ARRAY_METADATA, {"content": '{"inputs": [[NaN, 1]]}'}, "inputs.0.0: .*finite"),
    "wrong shape": (ARRAY_METADATA, rows([1, 2], [1]), r"inputs.1: .*\[1\].*\[2\]"),
    "ragged": (ARRAY_METADATA, rows([1, [2]]), "inputs.0: .*lengths"),
    "not numbers": (ARRAY_METADATA, rows([1, None]), "inputs.0: .*numbers"),
    "wrong npz": (ARRAY_METADATA, {"files": {"file": npz(x=np.ones((1, 3)))}}, r"file: .*\[3\]"),
    "not an image": (IMAGE_METADATA, rows("cät.jpg"), "inputs.0: .*base64"),
    "wrong kind": (TABLE_METADATA, {"files": {"file": png()}}, "file: .*images.*a table"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_rows_that_do_not_fit_the_model_are_refused_by_name(ask, refused, case):
    metadata, request, pattern = MISFITS[case]
    detail = refused(ask(metadata, **request).result(60), 422, "invalid_request")["detail"]
    assert re.search(pattern, detail)


def test_a_job_without_weights_and_too_large_a_body_are_refused(service, ask, refused):
    refused(ask(TABLE_METADATA, content=b" " * (2**24 + 1)).result(), 413, "too_large")
    refused(ask({"unreadable": True}, **rows(ROW)).result(), 409, "no_model")
    refused(service.http.post(f"/v1/jobs/{service.submit(TINY_JOB)}/predict"), 409, "no_model")
    refused(service.http.post("/v1/jobs/absent/predict"), 404, "not_found")


def test_a_worker_that_blames_the_rows_gives_a_422(ask, link, refused):
    reply = ask(ARRAY_METADATA, **rows([1, 2]))
    link.fail(link.take(), "invalid_input", "Row 1 is too large.")
    assert (
        refused(reply.result(), 422, "invalid_request")["detail"] == "inputs: Row 1 is too large."
    )
