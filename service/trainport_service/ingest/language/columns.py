"""Finds the columns that a language model reads, and keeps them exactly as they were written.

A table with messages is a language model's alone, so its columns are replaced. A flat one may as
well be a classifier's, so each keeps its usual reading and gets a twin: `Column.as_written`.
"""

import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from trainport.manifest import Layout
from trainport.refusal import Refusal
from trainport_service.ingest.intake import Intake, shown
from trainport_service.ingest.language.messages import (
    MAY_HOLD_MESSAGES,
    BadCellError,
    Message,
    as_json,
    holds_messages,
    parsed,
    read_chat,
    read_history,
    read_tools,
)
from trainport_service.ingest.tables.raw import Block, RawTable, text_array

CHAT_NAMES = ("messages", "conversations", "conversation")
# What a file may call each column. The first that it has is taken.
_SPELLINGS: dict[str, tuple[str, ...]] = {
    "messages": (*CHAT_NAMES, "input.messages"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "tools": ("tools", "input.tools", "functions"),
    "history": ("history",),
    **{
        name: (name,)
        for name in ("prompt", "completion", "instruction", "input", "output", "system", "text")
    },
}
_NAMES = frozenset(name for names in _SPELLINGS.values() for name in names)
_ANSWERS = ("completion", "output", "chosen", "rejected")
_NEVER_MESSAGES = ("instruction", "input", "output", "system", "text", "tools", "history")
_STARTS_NESTED = re.compile(r"\s*[\[{]")
_CELLS_TO_TELL = 20

Row = dict[str, Any]
"""By stored name: a list of messages or of tools, a text, or None."""


def may_be_nested(name: str, intake: Intake) -> bool:
    """Whether a format should hand over this column's lists and objects, as JSON."""
    return name.lower() in _NAMES or name == intake.request.prompt_column


def twin_of(name: str) -> str:
    return f"{name}\nas written"  # No column's own name has a line break.


class LanguageColumns:
    """Its attributes are complete once `blocks` has been read."""

    def __init__(self, table: RawTable, intake: Intake) -> None:
        self._table = table
        self._intake = intake
        self._spellings = dict(_SPELLINGS)
        self._wanted: list[str] = []
        self._rows = self._idle_rows = 0
        self._first_fault = ""
        self.layout: Layout | None = None
        self.with_messages: set[str] = set()
        """The stored columns that hold messages."""
        self.exact: set[str] = set()
        """The stored columns, twins too, whose cells must stay as they are."""
        self.sources: set[str] = set()
        """The file's columns that they came from."""
        self.changed: set[str] = set()
        """Those of them whose usual reading has another name, or changes a cell."""

    def blocks(self) -> Iterator[Block]:
        is_off = self._intake.predicting and not self._intake.request.prompt_column
        for index, block in enumerate(self._table.blocks):
            if not (index or is_off):
                self._recognise(block)
            yield self._converted(block) if self._wanted else block
        if self.with_messages and self._idle_rows == self._rows > 0:
            raise Refusal(
                "file",
                f"No row has anything to learn: {self._first_fault}. End each with the answer "
                "that the model should give.",
            )

    def _recognise(self, block: Block) -> None:
        found = self._find(block, list(_SPELLINGS))
        if "input" in found and self._holds_messages(block, found["input"]):
            self._spellings["messages"] += ("input",)  # OpenAI's pairs, and not Alpaca's.
            found = self._find(block, list(_SPELLINGS))
        has_chats = "messages" in found and self._holds_messages(block, found["messages"])
        if column := self._intake.request.prompt_column:
            spellings = self._spellings.get(column, (column, column.lower()))
            self._spellings[column] = (*spellings, "prompt")
            self.with_messages.add("messages")
            wanted = ["messages", column]
        elif {"chosen", "rejected"} <= found.keys():
            prompts: list[str] = [name for name in ("prompt", "instruction") if name in found]
            prompt = prompts[:1] or ["messages"] * has_chats
            self.layout, wanted = "preference", [*prompt, "chosen", "rejected"]
        elif has_chats:
            self.layout, wanted = "chat", ["messages"]
        elif {"prompt", "completion"} <= found.keys():
            self.layout, wanted = "completion", ["prompt", "completion"]
        elif {"instruction", "output"} <= found.keys():
            self.layout, wanted = "completion", ["instruction", "output"]
        else:
            self._wanted = ["text"] * ("text" in found)
            return
        self._wanted = [
            *wanted,
            *["input"] * ("instruction" in wanted),
            "system",
            "tools",
            "history",
        ]
        for name, source in self._find(block, wanted).items():
            if name == "messages" or (
                name not in _NEVER_MESSAGES and self._holds_messages(block, source)
            ):
                self.with_messages.add(self._stored_name(name))

    def _find(self, block: Block, names: list[str]) -> dict[str, str]:
        """The file's column for each of `names` that it has."""
        present = {name.lower(): name for name in reversed(block.written)}
        present |= {name: name for name in block.written}
        found = {}
        for name in names:
            spellings = self._spellings[name]
            if source := next((present[each] for each in spellings if each in present), None):
                found[name] = source
        return found

    def _stored_name(self, name: str) -> str:
        return "prompt" if name == "messages" and self.layout == "preference" else name

    def _holds_messages(self, block: Block, source: str) -> bool:
        if source in self._intake.options.types:
            return False
        cells = block.written[source]
        likely = cells.filter(pc.match_substring_regex(cells, MAY_HOLD_MESSAGES))
        return any(map(holds_messages, likely[:_CELLS_TO_TELL].to_pylist()))

    def _converted(self, block: Block) -> Block:
        sources = {
            self._stored_name(name): source
            for name, source in self._find(block, self._wanted).items()
        }
        if self._wanted == ["text"]:
            texts = {name: block.written[source] for name, source in sources.items()}
        else:
            texts = self._read(block, sources)
        self.sources.update(sources.values())
        cells = dict(block.cells)
        exact = {}
        for name, column in texts.items():
            source = sources.get(name, name)
            if self.with_messages or source not in cells:
                exact[name] = column
                continue
            exact[twin_of(source)] = column
            is_same = cells[source].fill_null("").equals(column.fill_null(""))
            if source != name or not is_same or self._intake.options.missing:
                self.changed.add(source)
        if self.with_messages and not self._intake.predicting:
            parts = tuple(f"{source}." for source in sources.values())
            cells = {
                name: column
                for name, column in cells.items()
                if name not in self.sources and not name.startswith(parts)
            }
        self.exact.update(exact)
        is_flat = not self.with_messages
        return Block(block.lines, cells | exact if is_flat else exact | cells | exact, {})

    def _read(self, block: Block, sources: dict[str, str]) -> dict[str, pa.Array]:
        for name, source in sources.items():
            is_text = name not in self.with_messages and name not in _NEVER_MESSAGES
            if is_text and self._holds_messages(block, source):
                raise Refusal(
                    "file",
                    f"{shown(source)} holds texts at first, and messages somewhere after "
                    f"{self._table.place} {block.lines[0]:,}. Write all its rows in one way.",
                )
        columns = {name: block.written[source].to_pylist() for name, source in sources.items()}
        rows = []
        for index, line in enumerate(block.lines.tolist()):
            place = f"{self._table.place} {line:,}"
            try:
                rows.append(self._row({name: cells[index] for name, cells in columns.items()}))
                self._read_history(rows[-1], place)
            except BadCellError as error:
                subject = f"The row on {place}" if self._table.place == "line" else place.title()
                raise Refusal("file", f"{subject} {error}.") from None
            self._check(rows[-1], place)
        names = dict.fromkeys([*sources, *["tools"] * any("tools" in row for row in rows)])
        return {name: text_array([_cell(row.get(name)) for row in rows]) for name in names}

    def _row(self, cells: dict[str, str | None]) -> Row:
        row: Row = dict(cells)
        tools = None
        if (cell := cells.get("tools")) and _STARTS_NESTED.match(cell):
            tools = parsed(cell)
        elif cell and cell.strip() not in ("", "null", "None", "nan") and self.with_messages:
            tools = cell
        for name in self.with_messages:
            if not (cell := cells.get(name)):
                row[name] = None
            elif self._is_chat(name, cell):
                row[name], own_tools = read_chat(parsed(cell))
                tools = tools or own_tools
            else:
                row[name] = [{"role": "assistant" if name in _ANSWERS else "user", "content": cell}]
        if tools or "tools" in row:
            row["tools"] = read_tools(tools) if tools else None
        return row

    def _read_history(self, row: Row, place: str) -> None:
        if "history" not in row:
            return
        turns = read_history(cell) if (cell := (row["history"] or "").strip()) else []
        if turns is None:
            summary = (
                'A language model gets a `history` only as pairs, such as [["Hi", "Hello"]], or as '
                "messages. It does not see these"
            )
            self._intake.warn("history_left_out", summary, f"{shown(cell)} in {place}")
        row["history"] = turns or None

    def _is_chat(self, name: str, cell: str) -> bool:
        """Else it is the text of one message."""
        if name == "messages" and not self._intake.predicting:
            return True
        return cell == "[]" or bool(re.match(MAY_HOLD_MESSAGES, cell))

    def _check(self, row: Row, place: str) -> None:
        if column := self._intake.request.prompt_column:
            if not (row["messages"] or row.get(column)):
                keys = " or ".join(map(shown, dict.fromkeys([column, "messages"])))
                raise Refusal("file", f"There is no prompt in {place}. Give it as {keys}.")
            return
        self._rows += 1
        names = [name for name in ("messages", *_ANSWERS) if name in self._wanted]
        if self.layout == "preference":
            names = ["chosen", "rejected"]
        faults = [fault for name in names if (fault := _fault(row.get(name)))]
        if self.layout == "preference" and not faults and row["chosen"] == row["rejected"]:
            summary = "Pairs whose two answers are the same teach nothing"
            self._intake.warn("same_answers", summary, place)
        if faults:
            self._idle_rows += 1
            self._first_fault = self._first_fault or f"{place} has {faults[0]}"
            summary = "A language model has nothing to learn from these rows"
            self._intake.warn("nothing_to_learn", summary, f"{place} has {faults[0]}")
        elif any(isinstance(row[name], list) and row[name][-1]["role"] == "user" for name in names):
            summary = "Chats that end with the user's turn are learnt up to their last answer"
            self._intake.warn("unanswered_turn", summary, place)


def _fault(answer: list[Message] | str | None) -> str | None:
    """Why nothing in it would be scored."""
    if not isinstance(answer, list):
        return None if answer and answer.strip() else "an empty answer"
    turns = [message for message in answer if message["role"] == "assistant"]
    if not turns:
        return "no assistant's turn"
    if not (scored := [turn for turn in turns if "weight" not in turn]):
        return "only answers of weight 0"
    if not any(turn["content"].strip() or "tool_calls" in turn for turn in scored):
        return "an empty answer"
    return None


def _cell(value: list[Any] | str | None) -> str | None:
    return (as_json(value) if isinstance(value, list) else value) or None
