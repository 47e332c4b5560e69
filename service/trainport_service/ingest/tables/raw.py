"""A table as a format hands it over: named columns of text, block by block."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainport.refusal import Refusal
from trainport_service.ingest.intake import Intake, listed, shown
from trainport_service.ingest.limits import MAX_COLUMNS, MAX_NAME_CHARACTERS

Place = Literal["line", "row"]
Lines = NDArray[np.int64]
# All but the common letters and signs that have one spelling. A no-break space is not among those.
_MAY_BE_RESPELLED = (
    r"[^\x00-\x9f\xa1-\x{2ff}\x{400}-\x{482}\x{2010}-\x{2027}\x{3000}-\x{3029}\x{3041}-\x{3096}"
    r"\x{30a0}-\x{30ff}\x{4e00}-\x{9fff}\x{ac00}-\x{d7a3}\x{ff00}-\x{ffef}]"
)


class Block(NamedTuple):
    lines: Lines
    """Where in the file each row begins."""
    cells: dict[str, pa.Array]
    """A column that a block lacks is empty there."""
    written: dict[str, pa.Array]
    """The cells before they were cleaned, and as JSON the nested ones that may be chats."""

    def take(self, rows: NDArray[np.bool_]) -> "Block":
        mask = pa.array(rows)
        cells, written = (
            {name: each.filter(mask) for name, each in columns.items()}
            for columns in (self.cells, self.written)
        )
        return Block(self.lines[rows], cells, written)


class Example(NamedTuple):
    line: int
    text: str


@dataclass(frozen=True)
class RawTable:
    blocks: Iterator[Block]
    place: Place
    """What `Block.lines` counts."""
    typed: bool = False
    """Whether the format has numbers of its own. They come with a point in any country."""
    point_in_doubt: bool = False
    """Whether `1.234` may well be a thousand, as where semicolons separate the cells."""
    unnamed: frozenset[str] = frozenset()
    """The columns that were given their names here."""
    percent_columns: set[str] = field(default_factory=set)
    """The columns whose fractions are shown as percentages. It grows as `blocks` is read."""
    list_columns: dict[str, None] = field(default_factory=dict)
    """The columns that had lists or binary values, in order. It grows likewise."""
    label_columns: set[str] = field(default_factory=set)
    """The columns whose lists were kept, as JSON. It grows likewise."""


def text_array(cells: Sequence[str | None]) -> pa.Array:
    try:
        return pa.array(cells, pa.string())
    except UnicodeEncodeError:  # JSON can spell half of an emoji.
        return pa.array([cell and cell.encode(errors="replace") for cell in cells], pa.string())


def cleaned_block(
    lines: Lines, cells: dict[str, pa.Array], nested: dict[str, pa.Array] | None = None
) -> Block:
    """A block whose cells are trimmed, have their accents composed, and are null where empty."""
    cleaned = {name: _cleaned(column) for name, column in cells.items()}
    return Block(lines, cleaned, cells | (nested or {}))


def _cleaned(cells: pa.Array) -> pa.Array:
    content = content_bytes(cells)
    if content.size and content.min() == 0:
        cells = pc.replace_substring(cells, "\0", "")
    if content.size and content.max() > 127:
        odd = pc.match_substring_regex(cells, _MAY_BE_RESPELLED).fill_null(False)
        if odd.true_count:
            # Not `utf8_normalize`, which before Arrow 26 takes accents apart when asked for NFC.
            texts = pc.replace_substring(cells.filter(odd), "\xa0", " ").to_pylist()
            normal = text_array([unicodedata.normalize("NFC", text) for text in texts])
            cells = pc.replace_with_mask(cells, odd, normal)
        cells = pc.utf8_trim_whitespace(cells)
    elif content.size and content.min() <= ord(" "):
        cells = pc.ascii_trim_whitespace(cells)
    return nulled(cells, pc.equal(pc.binary_length(cells), pa.scalar(0, pa.int32())))


def content_bytes(cells: pa.Array) -> NDArray[np.uint8]:
    """The UTF-8 of all cells end to end, not copied: a quick way to rule things out."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32)[[cells.offset, cells.offset + len(cells)]]
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[1]]


def distinct_matches(cells: pa.Array, pattern: str) -> tuple[pa.Array, list[str]]:
    """The different cells that match, and each cell's index among them or null."""
    likely = pc.match_substring_regex(cells, pattern)
    encoded = nulled(cells, pc.invert(likely)).dictionary_encode()
    return encoded.indices, encoded.dictionary.to_pylist()


def nulled(cells: pa.Array, mask: pa.Array) -> pa.Array:
    return pc.if_else(mask, pa.scalar(None, cells.type), cells) if mask.true_count else cells


def first_where(mask: pa.Array, cells: pa.Array, lines: Lines) -> Example:
    row = pc.index(mask, True).as_py()
    return Example(int(lines[row]), cells[row].as_py())


def where(name: str, cell: Example, table: RawTable) -> str:
    return f"{shown(cell.text)} (column {shown(name)}, {table.place} {cell.line:,})"


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise Refusal(
            "file",
            f"It has more than {MAX_COLUMNS:,} columns. Remove some, or send the numbers as an "
            ".npz of x and y.",
        )


def clean_name(name: str) -> str:
    if len(name) > MAX_NAME_CHARACTERS:
        raise Refusal(
            "header",
            f"The column name {shown(name)} has over {MAX_NAME_CHARACTERS:,} characters. Shorten "
            "it, or set `header` to false if the first row is data.",
        )
    hidden = ("Cc", "Cs")
    visible = (" " if unicodedata.category(each) in hidden else each for each in name)
    return " ".join(unicodedata.normalize("NFC", "".join(visible)).strip("\ufeff\u200b").split())


def column_names(found: list[str], intake: Intake) -> list[str]:
    """A distinct name for each column: the user's `columns`, else the file's, else a number."""
    check_width(len(found))
    given = intake.options.columns
    if given and (len(given) > len(found) or any(found[len(given) :])):
        raise wrong_number_of_names(given, len(found))
    wanted = [clean_name(name) for name in given or found]
    wanted += [""] * (len(found) - len(wanted))
    reserved = set(wanted)
    names: dict[str, None] = {}
    for number, name in enumerate(wanted, start=1):
        unique = name
        if not name or name in names:
            unique = f"{name or 'column'}_{number}"
            while unique in reserved or unique in names:
                unique += "_"
            if name:
                example = f"column {number} is now {shown(unique)}"
                intake.warn("repeated_names", "Renamed columns whose name was taken", example)
        names[unique] = None
    return list(names)


def wrong_number_of_names(given: list[str], columns: int) -> Refusal:
    return Refusal(
        "columns",
        f"The table has {columns:,} columns, but there are {len(given):,} names: {listed(given)}. "
        "Give one for each.",
    )
