"""Reads a table's rows as chats, whichever columns hold their parts."""

import json
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import pyarrow.parquet as pq

from trainport.manifest import TABLE_FILE
from trainport.spec import DatasetSpec
from trainport_worker.data.chats.template import Chat, Message
from trainport_worker.runtime.messages import LocalDataset

Row = dict[str, Any]
"""A cell of the format `messages` is a list, and any other a string or None."""

_ROWS_AT_ONCE = 512


def read_rows(upload: LocalDataset, names: list[str]) -> Iterator[list[Row]]:
    """Those columns, and the ones that go with them by convention; some rows at a time."""
    columns = {column.name: column for column in upload.manifest.for_language().columns}
    wanted = [*names, "tools", "system", *["input"] * ("instruction" in names)]
    names = [name for name in dict.fromkeys(wanted) if name in columns]
    stored = {name: columns[name].as_written or name for name in names}

    def cell(name: str, value: Any) -> Any:
        if value is None:
            return None
        return json.loads(value) if columns[name].format == "messages" else str(value)

    with pq.ParquetFile(upload.files[TABLE_FILE]) as file:
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=list(set(stored.values()))):
            yield [
                {name: cell(name, row[stored[name]]) for name in names} for row in batch.to_pylist()
            ]


def prompt_of(row: Row, column: str | None, *, has_template: bool) -> Chat:
    cell = row.get(column or "")
    if column == "instruction" and isinstance(cell, str):
        # Alpaca's parts. With no template, nothing else would set the answer apart.
        cell = "\n\n".join(filter(None, [cell, row.get("input")])) + "\n\n" * (not has_template)
    history = [{"weight": 1} | turn for turn in json.loads(row.get("history") or "[]")]
    messages = _with_system(history + _messages(cell, "user"), row)
    return Chat(messages, json.loads(row.get("tools") or "null") or None)


def sides_of(row: Row, dataset: DatasetSpec, *, has_template: bool) -> list[Chat | str]:
    """What a row gives to learn from: one chat or text, or the chosen and the rejected one."""
    if dataset.text:
        cell = row[dataset.text]
        is_chat = isinstance(cell, list)
        return [prompt_of(row, dataset.text, has_template=has_template) if is_chat else cell or ""]
    cells = [row[name] for name in (dataset.completion, dataset.chosen, dataset.rejected) if name]
    prompt = prompt_of(row, dataset.prompt, has_template=has_template)
    answers = [_messages(cell, "assistant") for cell in cells]
    if all(answer and answer[0]["role"] in ("system", "user") for answer in answers):
        # Each is the whole chat. What a pair has in common is its prompt.
        columns = zip(*(answer[:-1] for answer in answers), strict=False)
        shared = [first for first, *_ in takewhile(lambda turns: turns[0] == turns[-1], columns)]
        answers = [each[len(shared) :] for each in answers]
        prompt = Chat(_with_system(shared, row), prompt.tools)
    elif not dataset.prompt and not any(isinstance(cell, list) for cell in cells):
        return [cell or "" for cell in cells]
    # Only the answers of a `history` have a weight of their own, and a pair compares none of them.
    unscored = {"weight": 0}
    context = [unscored | m if dataset.completion else m | unscored for m in prompt.messages]
    return [Chat(context + answer, prompt.tools) for answer in answers]


def _with_system(messages: list[Message], row: Row) -> list[Message]:
    if not row.get("system") or any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": row["system"]}, *messages]


def _messages(cell: list[Message] | str | None, role: str) -> list[Message]:
    if isinstance(cell, list):
        return cell
    return [{"role": role, "content": cell}] if cell else []
