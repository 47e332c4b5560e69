"""A table's rows as sequences of tokens, in a form that is made once and shared by all ranks."""

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch

from trainport.spec import DatasetSpec
from trainport_worker.data.chats.rows import read_rows, sides_of
from trainport_worker.data.chats.template import Chat, Passage, Template, Unwritable
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import LocalDataset


class Sequence(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray
    side: int
    """1 for a rejected answer, else 0."""


@dataclass(frozen=True)
class TokenRows:
    ids: np.ndarray
    """All sequences, end to end. Each ends with a scored token."""
    scored: np.ndarray
    sequence_ends: np.ndarray
    sides: np.ndarray
    row_ends: np.ndarray
    """Counted in sequences. A row with nothing to score has none."""
    full_lengths: np.ndarray
    """For each row, its longest sequence before truncation."""
    token_counts: np.ndarray
    scored_counts: np.ndarray
    spells_special: np.ndarray
    has_tools: np.ndarray

    def sequences(self, row: int) -> Iterator[Sequence]:
        for number in range(self.row_ends[row], self.row_ends[row + 1]):
            span = slice(self.sequence_ends[number], self.sequence_ends[number + 1])
            yield Sequence(self.ids[span], self.scored[span], int(self.sides[number]))

    def write(self, path: Path) -> None:
        # Not `save_file`, which may replace the file that the cache has locked.
        path.write_bytes(safetensors.numpy.save(vars(self)))

    @classmethod
    def read(cls, path: Path) -> "TokenRows":
        # Through torch, whose tensors are views of the file's pages.
        return cls(
            **{name: each.numpy() for name, each in safetensors.torch.load_file(path).items()}
        )


def tokenise(
    upload: LocalDataset, columns: list[str], dataset: DatasetSpec, template: Template, limit: int
) -> TokenRows:
    made = {field.name: array("q") for field in fields(TokenRows)}
    made |= {"ids": array("i"), "scored": array("b")}
    made["sequence_ends"].append(0)
    made["row_ends"].append(0)
    markers = [*template.tokenizer.all_special_tokens, template.end_of_turn]
    markers += [
        token.content
        for token in template.backend.get_added_tokens_decoder().values()
        if token.special
    ]
    special = re.compile("|".join(map(re.escape, markers)))
    for rows in read_rows(upload, columns):
        sides = [sides_of(row, dataset, has_template=template.exists) for row in rows]
        first = len(made["full_lengths"]) + 1
        written = [_passages(each, template, number) for number, each in enumerate(sides, first)]
        texts = [passage.text for row in written for _, passage in row]
        encodings = iter(template.backend.encode_batch(texts, add_special_tokens=False))
        for row, passages in zip(sides, written, strict=True):
            whole = [_marked(next(encodings), passage, side) for side, passage in passages]
            kept = [cut for sequence in whole if (cut := _truncated(sequence, limit))]
            if len({sequence.side for sequence in kept}) < len(row):
                kept = []
            for sequence in kept:
                made["ids"].frombytes(sequence.ids.tobytes())
                made["scored"].frombytes(sequence.scored.tobytes())
                made["sequence_ends"].append(len(made["ids"]))
                made["sides"].append(sequence.side)
            chats = [side for side in row if isinstance(side, Chat)]
            contents = (message["content"] for chat in chats for message in chat.messages)
            made["row_ends"].append(len(made["sides"]))
            made["full_lengths"].append(max((len(each.ids) for each in whole), default=0))
            made["token_counts"].append(sum(len(each.ids) for each in kept))
            made["scored_counts"].append(sum(int(each.scored.sum()) for each in kept))
            made["spells_special"].append(any(map(special.search, contents)))
            made["has_tools"].append(any(chat.tools for chat in chats))
    arrays = {name: np.asarray(values) for name, values in made.items()}
    return TokenRows(**arrays | {"scored": arrays["scored"].view(bool)})


def _passages(sides: list[Chat | str], template: Template, row: int) -> list[tuple[int, Passage]]:
    try:
        return [
            (number, passage)
            for number, side in enumerate(sides)
            if side
            for passage in (
                template.passages(side) if isinstance(side, Chat) else [template.whole_text(side)]
            )
        ]
    except Unwritable as error:
        raise JobFailure(
            "invalid_data",
            f"The model's chat template cannot write row {row:,}: {error}. Change such rows, or "
            "give another model.chat_template.",
        ) from error


def _marked(encoding: Any, passage: Passage, side: int) -> Sequence:
    """A token is scored if any of its characters is. The first has nothing to be predicted from."""
    starts, ends = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T
    scored = np.zeros(len(starts), dtype=bool)
    for start, end in passage.scored:
        scored |= (ends > start) & (starts < end)
    scored[:1] = False
    return Sequence(np.array(encoding.ids, dtype=np.int32), scored, side)


def _truncated(sequence: Sequence, limit: int) -> Sequence | None:
    places = np.flatnonzero(sequence.scored[:limit])
    end = places[-1] + 1 if len(places) else 0
    return Sequence(sequence.ids[:end], sequence.scored[:end], sequence.side) if end else None
