import csv
import io

import pyarrow.csv
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from trainport_service.ingest import encoding
from trainport_service.ingest.formats import delimited
from trainport_service.ingest.tables import quoting

HEADER = "city,price,count\n"
BODY = "Oslo,1.5,3\nLima,20.25,4\nOslo,-3.5,5\nLima,4.0,6\n"
CLEAN = HEADER + BODY
CELLS = {"city": ["Oslo", "Lima"] * 2, "price": [1.5, 20.25, -3.5, 4.0], "count": [3, 4, 5, 6]}
SAVED_OTHERWISE = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "title": "Prices, by city\n\n" + CLEAN.replace(",", ";"),
    "title with commas": "Prices, by city, for March\n" + CLEAN,
    "title with more commas than columns": "Oslo, Lima, Rome, Bonn\nMarch 3, 2024\n" + CLEAN,
    "a header typed with spaces": HEADER.replace(",", ", ") + BODY,
    "padded title": "Prices,,\n,,\n" + CLEAN,
    "export details": "Exported by,Shop\nRows,4\n\n" + CLEAN,
    "group names": "Place,Sales,Sales\n" + CLEAN,
    "units": HEADER + ",EUR,pieces\n" + BODY,
    "underlined": HEADER + "----,-----,-----\n" + BODY,
    "comments": "# made by a script\n" + HEADER + "# first day\n" + BODY,
    "total and note": CLEAN + "Total,22.25,18\n\nSource: the shop\n",
    "joined files": HEADER + BODY.replace("Oslo,-", HEADER + "Oslo,-"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "a delimiter after data rows": HEADER + BODY.replace("\n", ",\n"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", ").replace("Oslo", ' "Oslo" '),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "code fence": f"```csv\n{CLEAN}```\n",
}


@pytest.mark.parametrize("way", SAVED_OTHERWISE)
def test_a_file_saved_in_another_way_reads_as_the_clean_one(read, way):
    assert read(SAVED_OTHERWISE[way]).cells == CELLS


def test_a_clean_file_has_no_warnings_and_skipped_lines_are_named(read):
    assert read(CLEAN).warnings == {}
    warnings = read("Prices\n" + CLEAN + "Total,22.25,18\n").warnings
    assert "line 1, 'Prices'" in warnings["title_rows"]
    assert "line 7, 'Total'" in warnings["footer_rows"]


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", ["Zürich", "São Paulo"]),
        ("cp1252", ["café", "it\u2019s 5 °C"]),
        ("cp1252", ["Größe", "Ärger"]),
        ("gbk", ["男", "女"]),
        ("gbk", ["味道很好", "送餐太慢了"]),
        ("cp950", ["臺北市", "高雄市的天氣很好"]),
        ("cp932", ["東京タワー", "おはよう"]),
        ("cp949", ["서울 특별시", "부산 광역시"]),
        ("cp1251", ["Москва", "Санкт-Петербург"]),
        ("cp1250", ["Łódź", "Wrocław świętokrzyskie"]),
    ],
)
def test_a_legacy_encoding_is_found_and_reported(read, encoding, words):
    stored = read(f"word,n\n{words[0]},1\n{words[1]},2\n".encode(encoding))
    assert stored.cells["word"] == words
    assert "`encoding`" in stored.warnings["encoding_guessed"]


def test_the_encoding_is_judged_by_the_whole_file(read):
    content = ("word,n\n" + "plain,1\n" * 150_000 + "café,2\n").encode("cp1252")
    assert read(content).cells["word"][-1] == "café"


@pytest.mark.parametrize("words", [["Zürich", "Genève"], ["Zürich"] * 30, ["味道很好", "太慢"]])
def test_utf8_with_a_bad_byte_is_refused_by_its_line(read, refusal, words):
    content = "".join(f"{word},1\n" for word in ["word", *words]).encode() + b"caf\xe9,3\n"
    assert refusal(content).startswith(f"encoding: Line {len(words) + 2} is not valid utf-8")
    assert read(content, encoding="latin-1", header=True).cells["word"][-1] == "café"


def test_where_too_little_tells_utf8_the_warning_names_the_line_that_is_not(read):
    warning = read("word,n\nZürich,1\n".encode() + b"caf\xe9,3\n").warnings["encoding_guessed"]
    assert "line 3" in warning
    assert "rich,1" in warning


def test_control_characters_make_no_other_encoding_of_ascii_but_real_escapes_do(read):
    stored = read(CLEAN + BODY * 50 + "\x1b[31mRome,1,2\n")
    assert (stored.cells["city"][-1], stored.warnings) == ("\x1b[31mRome", {})
    assert read("word,n\n東京,1\n大阪,2\n".encode("iso2022_jp")).cells["word"] == ["東京", "大阪"]


@pytest.mark.parametrize("values", [["1.5", "2.5"] * 3, ["yes", "no"] * 3])
@pytest.mark.parametrize(
    ("top", "is_title"),
    [
        ("Prices, by city\ncity,v\n", True),
        ("Exported on March 3, 2024\ncity,v\n", True),
        ("Prices\nOslo, Lima, Rome\n\ncity,v\n", True),
        ("city, v\n", False),
    ],
)
def test_a_title_with_a_comma_is_no_header_of_two_columns(read, top, is_title, values):
    stored = read(top + "".join(f"Oslo,{value}\n" for value in values))
    assert (list(stored.cells), list(map(str, stored.cells["v"]))) == (["city", "v"], values)
    assert ("title_rows" in stored.warnings) == is_title


def test_text_that_is_ascii_as_far_as_the_sample_goes_is_utf8(read, refusal, monkeypatch):
    monkeypatch.setattr(encoding, "_SAMPLE_BYTES", len(CLEAN) - 1)
    assert read(CLEAN + "Zürich,1,2\n").cells["city"][-1] == "Zürich"
    assert refusal((CLEAN + "Zürich,1,2\n").encode("cp1252")).startswith("encoding: Line 6 ")


@pytest.mark.parametrize(
    "comments",
    ["# sales, all shops\n# in EUR\n", "# sales, all shops\n", "// by shop, b\n// Oslo, Lima\n"],
)
@pytest.mark.parametrize("values", [[10, 20, 30], ["x", "y", "x"]])
def test_comments_that_hold_the_delimiter_are_no_header(read, comments, values):
    content = comments + "a,b\n" + "".join(f"shop,{value}\n" for value in values)
    expected = {"a": ["shop"] * 3, "b": values}
    assert read(content).cells == expected
    assert "line 1" in read(content).warnings["title_rows"]
    trained = {"column_names": ["a", "b"], "purpose": "prediction"}
    assert read(content, **trained).cells["b"] == list(map(str, values))


def test_a_header_or_a_value_may_begin_as_a_comment_does(read):
    assert read("# made, today\n#,n\n1,5\n2,6\n").cells == {"#": [1, 2], "n": [5, 6]}
    assert read("# of rooms,n\n1,5\n2,6\n").cells == {"# of rooms": [1, 2], "n": [5, 6]}
    assert read("#f00,1\n#0f0,2\n#00f,4\nnone,3\n").manifest.rows == 4


def test_stray_quotes_in_tab_separated_text_swallow_no_row(read):
    texts = ['"opens here', "plain", 'closes here"', '"Great" film', 'a 5" disk', '"', "last"]
    stored = read("label\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert stored.cells["text"] == texts
    assert "line 2" in stored.warnings["stray_quotes"]


def test_a_quote_that_is_never_closed_swallows_no_row(read):
    content = 'n,text\n1,"open\n2,plain\n3,"a, b"\n4,"say \\"hi\\", ok"\n'
    assert read(content).cells["text"] == ['"open', "plain", "a, b", 'say "hi", ok']


def test_the_libraries_alone_would_lose_rows_to_a_stray_quote(read):
    content = 'n,text\n1,"open\n2,plain\n3,a 5" disk\n4,last\n'
    assert len(list(csv.DictReader(io.StringIO(content)))) == 2
    options = pyarrow.csv.ParseOptions(newlines_in_values=True)
    assert len(pyarrow.csv.read_csv(io.BytesIO(content.encode()), parse_options=options)) == 2
    assert read(content).cells["n"] == [1, 2, 3, 4]


def test_a_row_with_a_cell_too_many_is_refused_by_its_line(refusal):
    message = refusal('n,text\n1,"two\nlines"\n\n2,fine\n3,one, two\n4,fine\n')
    assert "Line 6 has 3 cells" in message
    assert "'two'" in message


def test_a_short_row_is_kept_and_named(read):
    stored = read(CLEAN + "Oslo,7.5\n")
    assert stored.cells["count"] == [3, 4, 5, 6, None]
    assert "line 6 has 2" in stored.warnings["uneven_rows"]


@pytest.mark.parametrize(
    "content", [BODY, "1,2\n3,4\n5,7\n9,8\n", "ham\tsee you\nspam\twin cash\nham\tok\nham\tbye\n"]
)
def test_a_missing_header_is_noticed_and_costs_no_row(read, content):
    stored = read(content)
    assert stored.manifest.rows == 4
    assert stored.manifest.columns[0].name == "column_1"
    assert "`columns`" in stored.warnings["no_header"]


def test_columns_names_a_table_with_or_without_a_header(read, refusal):
    renamed = dict(zip("abc", CELLS.values(), strict=True))
    assert read(BODY, columns="a, b, c").cells == renamed
    assert read(CLEAN, columns=["a", "b", "c"]).cells == renamed
    assert refusal(BODY, columns="a,b").startswith("columns: The table has 3 columns")
    assert read("a,b\nc,d\n", header="false").manifest.rows == 2


@pytest.mark.parametrize("header", ["country,2019,2020", "0,1,2", "shop,2024-01-01,2024-01-02"])
def test_running_numbers_can_be_names(read, header):
    assert list(read(f"{header}\n7,1.5,2.5\n8,3.5,4.5\n").cells) == header.split(",")


def test_a_name_that_is_also_one_cell_is_still_a_name(read):
    assert list(read("text,label\nfine,pos\ntext,neg\n").cells) == ["text", "label"]


def test_a_first_row_that_may_be_either_is_refused(refusal):
    assert refusal("5.1,x,1.4\n4.9,3.0,1.5\n4.7,3.2,1.3\n").startswith("header: Line 1")


def test_an_index_without_a_name_is_kept_as_an_identifier(read):
    for content in (",size\n0,1.5\n1,2.5\n5,1.5\n", '"size" "n"\n"1" 1.5 1\n"2" 2.5 1\n'):
        first, second, *_ = read(content).manifest.columns
        assert (first.name, first.identifier, second.name) == ("column_1", True, "size")


def test_repeated_names_are_made_distinct(read):
    assert read("a,a,a.b\n1,2,3\n4,5,6\n").cells == {"a": [1, 4], "a_2": [2, 5], "a.b": [3, 6]}


def test_one_column_is_not_cut_at_its_commas(read):
    assert read("price\n1,5\n2,25\n").cells == {"price": [1.5, 2.25]}
    texts = ["good, really", "bad", "so so", "well, no, never"]
    assert read("\n".join(["text", *texts])).cells == {"text": texts}


WORDS = st.text("abcé好 ,;|\t\n\"'\\", max_size=12).map(lambda text: f"w{text}".strip())
COLUMNS = st.sampled_from(
    [
        st.integers(-(2**62), 2**62),
        st.integers(-(10**6), 10**6).map(lambda number: number + 0.25),
        st.datetimes(),
        WORDS,
    ]
)


@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(
    data=st.data(),
    delimiter=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    quotes=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    mark=st.sampled_from(".,"),
    chunk=st.sampled_from([1, 50, 2**20]),
)
def test_any_table_in_any_dialect_reads_back(
    read, data, delimiter, line_end, quotes, encoding, mark, chunk
):
    rows = data.draw(st.integers(2, 8))
    table = {"key": list(range(10, 10 + rows))}
    for number, values in enumerate(data.draw(st.lists(COLUMNS, min_size=1, max_size=4))):
        rest = data.draw(st.lists(values | st.none(), min_size=rows - 1, max_size=rows - 1))
        table[f"name {number}"] = [data.draw(values), *rest]
    # In tab-separated text, a cell with a tab and a line break may look just like two rows.
    cells = str(list(table.values()))
    assume(not (delimiter == "\t" and "\\t" in cells and "\\n" in cells))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_end, quoting=quotes)
    writer.writerow(table)
    for row in zip(*table.values(), strict=True):
        writer.writerow(str(x).replace(".", mark) if isinstance(x, float) else x for x in row)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_CHUNK_CHARACTERS", chunk)
        patch.setattr(delimited, "_CHUNK_CHARACTERS_A_COLUMN", 0)
        patch.setattr(quoting, "_LOOK_AHEAD", 200)
        assert read(text.getvalue().encode(encoding)).cells == table


def test_double_colons_are_not_taken_for_empty_columns(refusal):
    assert "separated by '::'" in refusal("1::1193::5::978300760\n1::661::3::978302109\n")
