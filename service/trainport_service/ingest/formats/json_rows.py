"""JSON Lines, or a JSON array of objects. A list of messages may stand for an object.

pyarrow's reader takes no arrays and stops at a column that mixes `1` and `"1"`, so this uses
Python's.
"""

import json
import re
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np

from trainport.manifest import Manifest
from trainport.refusal import Refusal
from trainport_service.ingest.encoding import detect_encoding, open_text
from trainport_service.ingest.intake import Intake, Source, shown
from trainport_service.ingest.language.columns import CHAT_NAMES, may_be_nested
from trainport_service.ingest.language.messages import (
    MAY_HOLD_MESSAGES,
    MESSAGES_TO_TELL,
    as_json,
    holds_messages,
)
from trainport_service.ingest.limits import MAX_ROW_CHARACTERS
from trainport_service.ingest.tables import as_trained
from trainport_service.ingest.tables.lists import as_cell
from trainport_service.ingest.tables.raw import (
    Block,
    RawTable,
    check_width,
    clean_name,
    cleaned_block,
    text_array,
)
from trainport_service.ingest.tables.store import store_table

# Comments, and the code fence of a copy from a web page, may stand between rows.
_REMARK = r"(?:```|//|#)[^\n]*"
_START = re.compile(
    rf"(?>[\s\ufeff]|{_REMARK}\n|/\*.*?\*/)*+(?:(\[\s*)?\{{\s*([\"}}]|'\w+':)|\[\s*(\[|\]\s*$))"
)
_BETWEEN_OBJECTS = re.compile(rf"(?>[\s,\ufeff]++|{_REMARK}|/\*.*?\*/)*+")
_CHUNK_CHARACTERS = 2**20
_BLOCK_CELLS = 500_000
_BLOCK_CHARACTERS = 8 * 2**20
_MAX_NESTING = 20
_MAX_CHAT_NESTING = 100
_MAX_DIGITS = 1000
_NEAR = 0.75
_Record = tuple[int, dict[str, Any]]


class _Fraction(str):
    """A number with a point or an exponent, as opposed to a string that looks like one."""


class _Whole(str):
    """Any other number."""


def recognises(source: Source) -> bool:
    start = source.head.decode(detect_encoding(source.head), "replace")
    return bool(_START.match(start))


def read(source: Source, intake: Intake) -> Manifest:
    with open_text(source, intake) as text:
        return store_table(table_in(text, intake), intake)


def table_in(text: TextIO, intake: Intake) -> RawTable:
    lists: dict[str, None] = {}
    labels: set[str] = set()
    blocks = _blocks(_unwrapped(_Scanner(text).records()), lists, labels, intake)
    return RawTable(blocks, place="line", typed=True, list_columns=lists, label_columns=labels)


class _Scanner:
    """Takes one object after another from a text, holding little of it at a time."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._buffer = ""
        self._position = 0
        self._line = 1
        # Numbers stay as they were written, like the cells of any other format.
        self._decoder = json.JSONDecoder(parse_float=_Fraction, parse_int=_Whole, strict=False)

    def records(self) -> Iterator[_Record]:
        in_array = has_chats = has_begun = False
        while character := self._next_character():
            if character == "[" and not (in_array or has_chats):
                has_chats = self._is_one_of_several_chats(has_begun)
            if character == "{":
                yield self._line, self._value()
            elif character == "[" and (in_array or has_chats):
                yield self._line, self._chat()
            elif character == "[]"[in_array]:
                in_array = not in_array
                self._position += 1
            else:
                raise _no_row(self._line, self._buffer[self._position :].partition("\n")[0])
            has_begun = True
        if in_array:
            raise Refusal(
                "file", "The array is never closed: the file is cut short. Send it again."
            )

    def _next_character(self) -> str:
        while True:
            between = _BETWEEN_OBJECTS.match(self._buffer, self._position)
            assert between is not None
            self._move_to(between.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _is_one_of_several_chats(self, follows_rows: bool) -> bool:
        """A file that is one list is a table, even if its columns are `role` and `content`."""
        while (  # To the end of a long line, but not of a whole table on one.
            self._buffer.find("\n", self._position) < 0
            and len(self._buffer) - self._position <= MAX_ROW_CHARACTERS
            and re.match(MAY_HOLD_MESSAGES, self._buffer[self._position : self._position + 1000])
            and self._read_more()
        ):
            pass
        try:
            messages, end = self._decoder.raw_decode(self._buffer, self._position)
        except (ValueError, RecursionError):
            return False
        return _is_chat(messages, self._line) and (
            follows_rows or not _BETWEEN_OBJECTS.fullmatch(self._buffer, end) or self._read_more()
        )

    def _chat(self) -> dict[str, Any]:
        line, messages = self._line, self._value()
        if messages and not _is_chat(messages, line):
            raise _no_row(line, as_json(_with_numbers(messages, line)))
        return {"messages": messages}

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise _too_deep(self._line) from None
            except json.JSONDecodeError as error:
                fault = f"is not valid JSON ({error.msg}). Fix or remove it"
                if len(self._buffer) - self._position > MAX_ROW_CHARACTERS:
                    fault += f"; a row may have {MAX_ROW_CHARACTERS:,} characters"
                elif self._read_more():
                    continue
                raise Refusal("file", f"The row on line {self._line:,} {fault}.") from None
            self._move_to(end)
            return value

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        more = self._text.read(_CHUNK_CHARACTERS) + self._text.readline(_CHUNK_CHARACTERS)
        self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def _unwrapped(records: Iterator[_Record]) -> Iterator[_Record]:
    """Takes the rows out of a file that is one object such as `{"data": [{…}, {…}]}`."""
    first = list(islice(records, 2))
    if len(first) == 1:
        line, record = first[0]
        lists = [value for value in record.values() if isinstance(value, list) and value]
        is_rows = len(lists) == 1 and all(isinstance(item, dict) for item in lists[0])
        if is_rows and not _is_one_chat(record, line):
            return ((line, item) for item in lists[0])
    return chain(first, records)


def _is_one_chat(record: dict[str, Any], line: int) -> bool:
    return any(
        isinstance(value, list) and _is_chat(value, line)
        for key, value in record.items()
        if key.lower() in CHAT_NAMES
    )


def _is_chat(items: list[Any], line: int) -> bool:
    return holds_messages(as_json(_with_numbers(items[:MESSAGES_TO_TELL], line)))


def _with_numbers(value: Any, line: int, depth: int = 0) -> Any:
    """In a tool's arguments, 3 is not "3"."""
    if depth > _MAX_CHAT_NESTING:
        raise _too_deep(line)
    if isinstance(value, dict):
        return {key: _with_numbers(each, line, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_numbers(each, line, depth + 1) for each in value]
    is_number = isinstance(value, _Whole | _Fraction) and len(value) <= _MAX_DIGITS
    return json.loads(value) if is_number else value


def _as_labels(key: str, items: list[Any], intake: Intake) -> str | None:
    if intake.predicting or may_be_nested(key.partition(".")[0], intake):
        return None
    are_words = all(isinstance(item, str) and not isinstance(item, _Fraction) for item in items)
    return as_cell(items) if are_words else None


def _blocks(
    records: Iterator[_Record], lists: dict[str, None], labels: set[str], intake: Intake
) -> Iterator[Block]:
    names: dict[str, str] = {}
    nested: dict[str, dict[int, str]] = {}
    lines: list[int] = []
    rows: list[dict[str, str | None]] = []
    characters = 0
    misspellings = _Misspellings(intake.request.column_names)

    def block() -> Block:
        cells = {name: text_array([row.get(name) for row in rows]) for name in names.values()}
        as_written = {
            name: text_array([found.get(index, row.get(name)) for index, row in enumerate(rows)])
            for name, found in nested.items()
        }
        return cleaned_block(np.array(lines), cells, as_written)

    for line, record in records:
        row: dict[str, str | None] = {}
        keys = set()
        for key, value in record.items():
            if isinstance(value, list | dict) and may_be_nested(key, intake):
                text = as_json(_with_numbers(value, line))
                nested.setdefault(key, {})[len(rows)] = text
                characters += len(text)
        for key, value in _flattened(record, "", line, 0):
            if isinstance(value, list):
                cell = _as_labels(key, value, intake)
                if cell is None:
                    lists[key] = None
                if cell is None or not value:
                    continue
                value = cell
                labels.add(clean_name(key) or "unnamed")
            if key not in names:
                names[key] = clean_name(key) or "unnamed"
                check_width(len(names))
            keys.add(names[key])
            if isinstance(value, _Fraction) and as_trained.is_number(names[key], intake):
                value += "0" * (value[-4:-3] == "." and value[-3:].isdigit())  # Not a thousand.
            if value is not None:
                row[names[key]] = text = value if isinstance(value, str) else str(value).lower()
                characters += len(text)
        misspellings.look_at(keys, line)
        lines.append(line)
        rows.append(row)
        if len(rows) * (len(names) + 1) > _BLOCK_CELLS or characters > _BLOCK_CHARACTERS:
            yield block()
            lines, rows, characters = [], [], 0
            nested.clear()
    misspellings.refuse(set(names.values()))
    if rows:
        yield block()


class _Misspellings:
    """For prediction: a key that is misspelt in some rows would be missing in each of them."""

    def __init__(self, wanted: list[str]) -> None:
        self._wanted = set(wanted)
        self._folded = {name.casefold(): name for name in wanted}
        self._near: dict[str, list[str]] = {}
        self._found: dict[str, tuple[str, int]] = {}

    def look_at(self, keys: set[str], line: int) -> None:
        if self._wanted <= keys:
            return
        for key in keys - self._wanted:
            if key not in self._near:
                near = get_close_matches(key.casefold(), self._folded, cutoff=_NEAR)
                self._near[key] = [self._folded[name] for name in near]
            for name in set(self._near[key]) - keys:
                self._found.setdefault(name, (key, line))

    def refuse(self, columns: set[str]) -> None:
        """A column that every row lacks is not this class's to report."""
        for name, (key, line) in self._found.items():
            if name in columns:
                raise Refusal(
                    "file",
                    f"The row on line {line:,} has {shown(key)} but no {shown(name)}. Correct "
                    f"that key, or give {shown(name)} as null if it is a missing value.",
                )


def _flattened(
    record: dict[str, Any], prefix: str, line: int, depth: int
) -> Iterator[tuple[str, Any]]:
    if depth > _MAX_NESTING:
        raise _too_deep(line)
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.", line, depth + 1)
        else:
            yield prefix + key, value


def _no_row(line: int, found: str) -> Refusal:
    return Refusal(
        "file",
        f"Line {line:,} has {shown(found)} where a row should begin. Each row must be an object, "
        'such as {"size": 3, "label": "cat"}, or a list of messages.',
    )


def _too_deep(line: int) -> Refusal:
    return Refusal("file", f"Line {line:,} is nested over {_MAX_NESTING} deep. Flatten it.")
