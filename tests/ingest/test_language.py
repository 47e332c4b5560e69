"""Chats, prompts with answers, preference pairs and texts, in each form and format."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


ASK, YES, NO = (
    turn("user", " Is e\u0301 007?\n"),
    turn("assistant", "None"),
    turn("assistant", "NA"),
)
CHAT = [turn("system", 'Say "so", it\'s'), ASK, YES]
SHARED = [{"from": "human", "value": ASK["content"]}]
WEATHER = {"name": "weather", "parameters": {"type": "object", "maxProperties": 2}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"name": "weather", "arguments": {"days": 3, "zip": "007", "lat": 1.5}}


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_grid(rows, spell):
    cells = [[v if isinstance(v, str) else spell(v) for v in row.values()] for row in rows]
    return [list(rows[0]), *cells]


def as_csv(rows, spell=json.dumps):
    text = io.StringIO()
    csv.writer(text).writerows(as_grid(rows, spell))
    return text.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


def as_workbook(rows):
    book, file = Workbook(), io.BytesIO()
    for row in as_grid(rows, json.dumps):
        book.active.append(row)
    book.save(file)
    return file.getvalue()


FORMATS = {
    "lines": as_lines,
    "array": lambda rows: json.dumps(rows, indent=2),
    "parquet": as_parquet,
    "csv": as_csv,
    "csv with a blank line": lambda rows: as_csv(rows) + "\r\n",
    "pandas": lambda rows: as_csv(rows, repr),
    "numpy": lambda rows: as_csv(rows, lambda cell: repr(cell).replace("}, {'role", "} {'role")),
    "xlsx": as_workbook,
}
PAIR = {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}
FORMS = {
    "openai": ({"messages": CHAT, "tools": TOOLS}, "chat", None),
    "sharegpt": (
        {
            "Conversations": [*SHARED, {"from": "GPT", "value": "None"}],
            "system": " NA",
            "tools": [WEATHER],
        },
        "chat",
        {"messages": [ASK, YES], "system": " NA", "tools": TOOLS},
    ),
    "alpaca": ({"instruction": " Add e\u0301", "input": "007", "output": "42"}, "completion", None),
    "alpaca with history": (
        {"instruction": "And?", "output": "So", "history": [[ASK["content"], "None"]]},
        "completion",
        {"instruction": "And?", "output": "So", "history": [ASK, YES]},
    ),
    "history of messages": (
        {"prompt": "And?", "completion": "So", "history": CHAT},
        "completion",
        None,
    ),
    "texts": (
        {"Prompt": "a\xa0b\n", "COMPLETION": " None"},
        "completion",
        {"prompt": "a\xa0b\n", "completion": " None"},
    ),
    "messages": ({"prompt": [ASK], "completion": [YES]}, "completion", None),
    "openai pairs": (
        {
            "input": {"messages": [ASK], "tools": TOOLS},
            "preferred_output": [YES],
            "non_preferred_output": [NO],
        },
        "preference",
        PAIR | {"tools": TOOLS},
    ),
    "trl pairs": (PAIR | {"prompt": " 1"}, "preference", None),
    "trl whole chats": ({"chosen": [ASK, YES], "rejected": [ASK, NO]}, "preference", None),
    "trl texts": ({"prompt": "Q ", "chosen": "1.50", "rejected": "NA"}, "preference", None),
    "sharegpt pairs": (
        {
            "conversations": SHARED,
            "chosen": {"from": "gpt", "value": "None"},
            "rejected": {"from": "gpt", "value": "NA"},
        },
        "preference",
        PAIR,
    ),
    "text": ({"text": "  if x:\n    y ", "source": "a"}, None, None),
}


def seen(stored):
    """The rows as a language model gets them."""
    cells, columns = stored.cells, {}
    for column in stored.manifest.for_language().columns:
        values = cells[column.as_written or column.name]
        if column.format or column.name in ("tools", "history"):
            values = [value and json.loads(value) for value in values]
        columns.setdefault(column.name.lower(), values)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_every_form_reaches_the_model_as_written(read, write):
    for name, (row, layout, wanted) in FORMS.items():
        stored = read(write([row, row]))
        assert (stored.manifest.layout, seen(stored)) == (layout, [wanted or row] * 2), name
        assert stored.warnings.keys() <= {"codes", "gap_words", "kept_as_written"}, name
        has_messages = any(column.format for column in stored.manifest.columns)
        assert stored.manifest.format_version == 1 + has_messages


@pytest.mark.parametrize(
    "content",
    [
        as_lines([CHAT, [ASK, NO]]),
        as_lines([{"messages": CHAT}, [ASK, NO]]),
        json.dumps([CHAT, [ASK, NO]]),
        json.dumps([CHAT, [ASK, NO]], indent=2),
        json.dumps(CHAT, indent=2) + json.dumps([ASK, NO], indent=2),
    ],
)
def test_a_bare_list_of_messages_is_a_chat(read, content):
    stored = read(content)
    assert (stored.manifest.layout, stored.warnings) == ("chat", {})
    assert seen(stored) == [{"messages": CHAT}, {"messages": [ASK, NO]}]


def test_a_chat_is_known_though_its_first_message_has_no_content(read):
    chat = [{"role": "system", "content": None}, ASK, YES]
    for rows in ([chat, chat], [{"messages": chat}] * 2):
        assert seen(read(as_lines(rows))) == [{"messages": [turn("system", ""), ASK, YES]}] * 2


@pytest.mark.parametrize(
    "frame", ["Chats of March\n\n{}", "Chats, all\nBy hand\n\n{}", "```csv\n{}```\n"]
)
def test_a_title_or_a_fence_above_the_one_column_of_chats_is_skipped(read, frame):
    stored = read(frame.format(as_csv([{"messages": CHAT}] * 8)))
    assert seen(stored) == [{"messages": CHAT}] * 8
    assert "line 1" in stored.warnings["title_rows"]


def test_the_first_bare_chat_may_be_longer_than_is_read_at_once(read):
    chats = [[ASK, turn("assistant", "so " * 2**20)], CHAT]
    assert seen(read(as_lines(chats))) == [{"messages": chat} for chat in chats]


def test_other_lists_are_no_chats(read, refusal):
    assert read(json.dumps([YES, NO]) + "\n").cells["role"] == ["assistant"] * 2
    staff = [{"role": "cook", "age": 30}, {"role": "clerk", "age": 40}]
    assert read(as_lines([staff, staff])).cells["age"] == [30, 40] * 2
    assert "Line 2 has '[1, 2]'" in refusal(as_lines([CHAT, [1, 2]]))


def test_a_history_that_holds_no_turns_is_named(read):
    histories = [[], None, "Had a cold", [["a", "b", "c"]]]
    stored = read(as_lines({"instruction": "a", "output": "b", "history": h} for h in histories))
    assert [row["history"] for row in seen(stored)] == [None] * 4
    assert stored.warnings["history_left_out"].count(" in line ") == 2
    assert "'Had a cold' in line 3" in stored.warnings["history_left_out"]


def test_messages_get_one_form(read):
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]
    spelt = CALL | {"arguments": json.dumps(CALL["arguments"])}
    openai = [
        {"Role": "Developer", "Content": parts},
        turn("user", 42, name="ann", weight=1),
        turn("assistant", None, tool_calls=[{"id": "c1", "function": spelt}], weight=0),
        turn("tool", {"degrees": 20}, tool_call_id="c1"),
        turn("assistant", "Warm", reasoning_content="Hm", refusal=None),
    ]
    shared = [
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "20"},
    ]
    first, second = seen(
        read(as_lines([{"messages": openai, "id": 1}, {"messages": shared, "id": 2}]))
    )
    call = {"id": "c1", "type": "function", "function": CALL}
    assert first["messages"] == [
        turn("system", "a b"),
        turn("user", "42", name="ann"),
        turn("assistant", "", weight=0, tool_calls=[call]),
        turn("tool", '{"degrees": 20}', tool_call_id="c1"),
        turn("assistant", "Warm", reasoning_content="Hm"),
    ]
    calling = turn("assistant", "", tool_calls=[call | {"id": "call00001"}])
    assert second == {"messages": [calling, turn("tool", "20")], "id": 2}


def test_parquet_gives_no_call_the_arguments_of_another(read):
    calls = [CALL, {"name": "time", "arguments": {"zone": "UTC"}}]
    rows = [
        {"messages": [turn("assistant", "", tool_calls=[{"function": call}])]} for call in calls
    ]
    stored = seen(read(as_parquet(rows)))
    assert [row["messages"][0]["tool_calls"][0]["function"] for row in stored] == calls


def test_a_flat_table_keeps_its_reading_for_a_job_with_a_target(read):
    stored = read("Prompt,completion\n one ,1.50\ntwo,NA\nthree, 3\n")
    assert stored.types == {"Prompt": "category", "completion": "number"}
    assert stored.cells["Prompt"] == ["one", "two", "three"]
    assert stored.cells["completion"] == [1.5, None, 3]
    assert [row["completion"] for row in seen(stored)] == ["1.50", "NA", " 3"]


@pytest.mark.parametrize("answers", [["1", "2", "3", "many"], ["1,234"] * 2, ["01/02/2024"] * 2])
def test_answers_that_would_make_no_target_are_texts(read, answers):
    stored = read(as_csv([{"prompt": "Q", "completion": answer} for answer in answers]))
    assert stored.cells["completion"] == answers


def test_other_lists_and_objects_are_not_taken_for_chats(read):
    row = {"messages": ["hi"], "input": {"size": 3}, "label": "a"}
    stored = read(as_lines([row, row]))
    assert (stored.manifest.layout, list(stored.cells)) == (None, ["input.size", "label"])
    assert "'messages'" in stored.warnings["nested_values"]
    row = {"prompt": "Who?", "completion": '{"role": "cook", "age": 3}'}
    assert seen(read(as_lines([row, row]))) == [row, row]


def test_a_chat_may_be_longer_than_another_cell(read):
    long = [turn("user", "word " * 400_000), YES]
    assert seen(read(as_lines([{"messages": long}, {"messages": CHAT}])))[0]["messages"] == long


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"messages": [turn("customer", "Hi")]}, "the unknown role 'customer'"),
        ({"messages": [{"content": "Hi"}]}, "no `role`"),
        ({"messages": [turn("user", [{"type": "image_url"}])]}, "of the type 'image_url'"),
        ({"messages": [YES | {"weight": 0.5}]}, "Give 0 or 1"),
        ({"messages": [YES | {"tool_calls": [CALL | {"arguments": "{a"}]}]}, "not valid JSON"),
        ({"messages": ["Hi"]}, "Give messages"),
        ({"messages": CHAT, "tools": "hammer"}, "Give a list of objects"),
        (None, "not valid JSON"),
    ],
)
def test_a_broken_row_is_refused_by_its_line(refusal, bad, cause):
    good = as_lines([{"messages": CHAT}])
    message = refusal(good + "\n" + (as_lines([bad]) if bad else good[:40] + "\n") + good)
    assert "line 3 " in message
    assert cause in message


def test_rows_with_nothing_to_learn_are_named_and_keep_their_place(read, refusal):
    chats = [
        CHAT,
        [ASK],
        [ASK, turn("assistant", " ")],
        [ASK, YES | {"weight": 0}],
        [],
        [*CHAT, ASK],
    ]
    stored = read(as_lines({"messages": chat} for chat in chats))
    assert [row["messages"] for row in seen(stored)] == chats
    assert stored.warnings["nothing_to_learn"].partition(": ")[2] == (
        "line 2 has no assistant's turn; line 3 has an empty answer; line 4 has only answers of "
        "weight 0; line 5 has no assistant's turn."
    )
    assert stored.warnings["unanswered_turn"].endswith(": line 6.")
    assert "No row has anything to learn" in refusal(as_lines([{"messages": [ASK]}] * 2))
    assert "only one row" in refusal(as_lines([{"messages": CHAT}]))


SENTENCES = [
    "It was late, and the street, wet with rain, lay empty.",
    '"Who goes there?" asked the guard at the gate.',
    "Nobody answered him, though he asked again.",
    "  He sat down; he slept, and dreamt, and snored, until dawn.",
]


def test_prose_has_a_row_for_each_line_or_paragraph(read):
    assert [row["text"] for row in seen(read("\n".join(SENTENCES) + "\n\n"))] == SENTENCES
    paragraphs = ["Chapter 1", "\n".join(SENTENCES[:2]), *SENTENCES[2:]]
    stored = read("\r\n\r\n".join(paragraphs))
    assert [row["text"] for row in seen(stored)] == paragraphs
    assert "each paragraph" in stored.warnings["plain_text"]


@pytest.mark.parametrize("form", ["{text}\t{label}", "{label}, {text}", "{text}; {label}"])
def test_sentences_with_labels_stay_a_table(read, form):
    rows = (form.format(text=f"This is film number {n}.", label="ab"[n % 2]) for n in range(9))
    assert len(read("\n".join(rows)).cells) == 2


def test_prompts_for_prediction_need_no_answer(read, refusal):
    asking = {"purpose": "prediction", "prompt_column": "question", "column_names": ["question"]}
    rows = [{"conversations": SHARED, "id": 1}, {"question": " 42", "id": 2}]
    first, second = seen(read(as_lines(rows), **asking))
    assert (first["messages"], second["messages"], second["question"]) == ([ASK], None, " 42")
    assert seen(read(as_lines(rows[:1]), **asking))[0]["messages"] == [ASK]
    assert read("\n".join(SENTENCES), **asking).cells == {"question": SENTENCES}
    assert "no prompt in line 3" in refusal(as_lines([*rows, {"id": 3}]), **asking)
