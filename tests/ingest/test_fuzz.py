"""Whatever is uploaded gives a result or a refusal, and never a crash.

FUZZ_EXAMPLES=20000 runs each test with that many fresh examples, and not with the seeded few.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import tarfile
from datetime import datetime
from functools import cache
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from PIL import Image

from tests.support.uploads import encoded, zipped
from trainport.labels import labels_in
from trainport.refusal import Refusal
from trainport_service.ingest.tables.dates import parse_date
from trainport_service.ingest.tables.numbers import parse_number

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "0"))
fuzz = settings(derandomize=not EXAMPLES, max_examples=EXAMPLES or 60, deadline=None, database=None)


def joined(*pieces, most):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


NUMBERS = joined(
    *"0159.,-+() '%$€eE\u2212\uff17\u0663\u00b2\xa0", "000", "9" * 19, "e308", "kg", "inf", most=7
)
PARTS = st.sampled_from(["0", "1", "02", "13", "29", "31", "0001", "2024", "9999", "Feb", "3rd"])
TIMES = joined(
    " ", "T", "0:00", "23:59", "24:00", ":59", ".1234567891", "pm", "Z", "+14", "-99:99", most=5
)
DATES = st.builds(str.join, st.sampled_from("-/. "), st.tuples(PARTS, PARTS, PARTS))
CELLS = NUMBERS | st.builds(str.__add__, DATES, TIMES) | st.sampled_from(["NA", "true", "a b"])
TEXT = joined(
    *",;\t|\"'\n\r #:\\\0\ufeffaé好1.", "\r\n", "a,b\n", "1,2\n", "sep=", "Total", most=40
)
JSON = joined(
    *'{}[],: \n"', '{"a":', '"b":', '{"a":1}', "1.500", "1e999", "null", "NaN", '"\\ud800"', most=20
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "header": st.booleans(),
        "skip_rows": st.integers(0, 2),
        "decimal": st.sampled_from(".,"),
        "delimiter": st.sampled_from(",; "),
        "purpose": st.just("prediction"),
    },
)
RED = encoded(Image.new("RGB", (4, 4), "red"))
TABLE = b"a,b\n1,x\n2,y\n"
NAMES = joined("/", "..", "\\", "train/", "test/", "cat/", "dog/", "é", "a.png", "b.csv", most=5)


def tarred(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue().rstrip(b"\0") + bytes(1024)


@cache
def sound_files():
    book, files = Workbook(), {name: io.BytesIO() for name in ("xlsx", "parquet", "npz")}
    for row in (["a", "b"], [1, "x"], [2, "y"]):
        book.active.append(row)
    book.save(files["xlsx"])
    pq.write_table(pa.table({"a": [1, 2], "b": ["x", "y"]}), files["parquet"])
    np.savez(files["npz"], x=np.eye(2), y=np.arange(2))
    pets = {"cat/1.png": RED, "dog/1.png": RED}
    return {name: file.getvalue() for name, file in files.items()} | {
        "zip": zipped(pets),
        "zipped table": zipped({"a.csv": TABLE}),
        "tar": tarred(pets),
        "tgz": gzip.compress(tarred(pets), mtime=0),
        "bzip2": bz2.compress(TABLE),
        "xz": lzma.compress(TABLE),
    }


@pytest.fixture(scope="module")
def attempt(read):
    """What is stored, or None after a refusal that can be sent as JSON."""

    def attempt(content, **options):
        stored = message = None
        try:
            stored = read(content, **options)
        except Refusal as refusal:
            message = refusal.message
        if stored is None:
            assert message.encode().endswith((b".", b"?"))
            return None
        assert stored.manifest.rows > 0
        assert stored.manifest.model_dump_json()
        if stored.manifest.kind == "table":
            assert {len(cells) for cells in stored.cells.values()} == {stored.manifest.rows}
        return stored

    return attempt


@fuzz
@given(content=st.binary(max_size=200), options=OPTIONS)
def test_any_bytes(attempt, content, options):
    attempt(content, **options)


@fuzz
@given(text=TEXT | JSON, encoding=st.sampled_from(["utf-8", "utf-16", "gb18030"]), options=OPTIONS)
def test_any_text(attempt, text, encoding, options):
    attempt(text.encode(encoding), **options)


@fuzz
@given(
    cells=st.lists(CELLS, min_size=1, max_size=4),
    types=st.sampled_from(["", "v:number", "v:datetime"]),
)
def test_any_column_keeps_its_rows(attempt, cells, types):
    content = "k,v\n" + "".join(f'{row},"{cell}"\n' for row, cell in enumerate(cells))
    if stored := attempt(content, header=True, types=types or {}):
        assert stored.cells["k"] == list(range(len(cells)))


@fuzz
@given(
    value=st.decimals(-(10**12), 10**12, places=2), marks=st.sampled_from([",.", ".,", " ,", "'."])
)
def test_a_written_number_reads_back(value, marks):
    text = f"{value:,}".translate(str.maketrans(",.", marks))
    assert float(parse_number(text).readings[marks[1]]) == float(value)


@fuzz
@given(
    moment=st.datetimes(datetime(1900, 1, 1), datetime(2099, 1, 1)),
    form=st.sampled_from(
        [("%d.%m.%Y %H:%M", "dmy"), ("%m/%d/%Y %I:%M %p", "mdy"), ("%B %d, %Y %H:%M", "mdy")]
    ),
)
def test_a_written_date_reads_back(moment, form):
    pattern, order = form
    assert parse_date(moment.strftime(pattern))[order] == moment.replace(second=0, microsecond=0)


@fuzz
@given(
    files=st.dictionaries(NAMES.filter(bool), st.sampled_from([RED, RED, TABLE, b""]), max_size=6),
    pack=st.sampled_from([zipped, tarred]),
)
def test_any_layout_of_an_archive(attempt, files, pack):
    attempt(pack(files))


@fuzz
@given(data=st.data())
def test_any_damage_to_a_file(attempt, data):
    content = bytearray(sound_files()[data.draw(st.sampled_from(list(sound_files())))])
    places = st.integers(0, len(content) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=4)):
        content[place] = byte
    attempt(bytes(content[: data.draw(st.none() | places)]))


CHAT_KEYS = st.sampled_from(
    [
        "role",
        "content",
        "from",
        "value",
        "weight",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "type",
        "text",
        "messages",
    ]
)
CHAT_VALUES = st.recursive(
    st.sampled_from(
        [None, 0, 1.5, True, "", "user", "gpt", "function_call", "text", "[", "\ud800"]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(CHAT_KEYS, inner, max_size=3),
    max_leaves=6,
)
MESSAGES = st.builds(
    dict.__or__,
    st.sampled_from([{"role": "assistant", "content": "a"}, {"from": "human", "value": "b"}]),
    st.dictionaries(CHAT_KEYS, CHAT_VALUES, max_size=2),
)
CHAT_COLUMNS = [
    ("messages", "tools", "system"),
    ("Prompt", "completion", "tools"),
    ("instruction", "input", "output"),
    ("history", "prompt", "completion"),
    ("input", "preferred_output", "non_preferred_output"),
    ("conversations", "chosen", "rejected"),
    ("text", "Text", "input"),
]


@fuzz
@given(
    names=st.sampled_from(CHAT_COLUMNS),
    rows=st.lists(
        st.lists(st.lists(MESSAGES, max_size=2) | MESSAGES | CHAT_VALUES, min_size=1, max_size=3),
        min_size=2,
        max_size=3,
    ),
    spell=st.sampled_from([None, json.dumps, ascii]),
    options=st.sampled_from([{}, {"purpose": "prediction", "prompt_column": "prompt"}]),
)
def test_any_chats(attempt, names, rows, spell, options):
    text = io.StringIO()
    if spell:
        csv.writer(text).writerows([names, *(map(spell, row) for row in rows)])
    else:
        text.writelines(json.dumps(dict(zip(names, row, strict=False))) + "\n" for row in rows)
    if stored := attempt(text.getvalue(), **options):
        chats = [stored.cells[each.name] for each in stored.manifest.columns if each.format]
        for cell in filter(None, chain(*chats)):
            for message in json.loads(cell):
                assert message["role"] in ("system", "user", "assistant", "tool")
                assert isinstance(message["content"], str)


@fuzz
@given(
    rows=st.lists(st.lists(MESSAGES | CHAT_VALUES, max_size=2) | MESSAGES, min_size=1, max_size=3),
    frame=st.sampled_from(["{}", "[{}]"]),
)
def test_any_bare_lists(attempt, rows, frame):
    attempt(frame.format(",\n".join(map(json.dumps, rows))))


@fuzz
@given(
    rows=st.lists(
        st.tuples(NAMES | NUMBERS, joined(*"ab1|;,[]'\" ", "[1, 2]", "None", "1.10", most=6)),
        max_size=4,
    ),
    header=st.sampled_from(["", "file,label\n", "Pets, 2024\nid,tags\n"]),
)
def test_any_table_of_labels(attempt, rows, header):
    csv.writer(text := io.StringIO()).writerows([("a.png", "cat"), *rows])
    attempt(zipped({"a.png": RED, "cat/1.png": RED, "labels.csv": header + text.getvalue()}))
    for _, cell in rows:
        assert all(label == label.strip() != "" for label in labels_in(cell, "|"))


@fuzz
@given(text=joined("So it goes, and on it goes. ", "Yes", "\n", "\n\n", " ", '"', "\0", most=12))
def test_any_prose(attempt, text):
    attempt(text)
