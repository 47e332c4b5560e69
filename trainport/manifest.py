"""What an upload turned out to hold, and the options that say how to read it.

Each kind of data is stored in one form, which is all that a worker has to understand:

- `table`: `data.parquet`, in the file's row order, with nulls for missing values. A number is int64
  if the whole column is whole, else float64. Categories and text are strings. Times are
  timestamp[us], and a time of day is that time on 1970-01-01. A cell of the format `messages` is a
  JSON list in OpenAI's form, with each `content` a string and a call's `arguments` an object.
- `images`: `index.parquet` (`path`, `label`, `split`, `offset`, `size`) and `images.bin`, the
  encoded files end to end. A folder read in place has only the index, with a null `offset` and
  each `path` relative to the folder. `split` is `train` or `validation`. Beside that index,
  `listing.json` has the path, size and time of each image that was in the folder. Images that came
  with a table have `data.parquet` too, row for row with the index; without class folders their
  `label` is null.
- `arrays`: `x.npy` and `y.npy`, in C order and native byte order.
"""

import codecs
import csv
import json
from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator

from trainport.resources import JobWarning, Resource

TABLE_FILE = "data.parquet"
INDEX_FILE = "index.parquet"
IMAGES_FILE = "images.bin"
LISTING_FILE = "listing.json"
X_FILE = "x.npy"
Y_FILE = "y.npy"

MAX_COUNTED_VALUES = 100_000
PADDED_NUMBER = r"^(-?)0*(\d+)(?:\.0+|(\.\d+))?$"
"""Its groups spell a category such as 007 or 7.0 plainly."""

DataKind = Literal["table", "images", "arrays"]
Layout = Literal["chat", "completion", "preference"]
ColumnType = Literal["number", "category", "text", "datetime"]
DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal[".", ","]

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


def are_alike(one: ColumnType, other: ColumnType) -> bool:
    """Whether a model that read one can read the other. Categories and texts are both strings."""
    return one == other or {one, other} == {"category", "text"}


class ReadOptions(Resource):
    """How to read a table. Whatever is left out is found from the file."""

    model_config = ConfigDict(extra="forbid")

    header: bool | None = None
    """Whether the first row holds the columns' names."""
    columns: list[str] | None = None
    """Names for all columns, in order, as a list or comma-separated. They replace a header's."""
    delimiter: str | None = None
    """The character between cells, or `tab`, `comma`, `semicolon` or `space`."""
    encoding: str | None = None
    """The text encoding, such as `utf-8`, `cp1252` or `gbk`."""
    types: dict[str, ColumnType] = {}
    """The types of some columns, as an object or as `name:type,name:type`."""
    decimal: DecimalMark | None = None
    """The decimal mark, for numbers such as `1,234` that can be read in two ways."""
    date_order: DateOrder | None = None
    """The order of day, month and year, for dates such as `01/02/2024`."""
    missing: list[str] = []
    """More spellings of a missing value, such as `-999`, as a list or comma-separated."""
    skip_rows: int | None = Field(default=None, ge=0, le=10_000)
    """The number of lines above the table."""
    sheet: str | None = None
    """The name of a workbook's sheet."""

    @field_validator("columns", "missing", mode="before")
    @classmethod
    def _split_list(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return json.loads(value) if value.startswith('["') else _split_commas(value)

    @field_validator("types", mode="before")
    @classmethod
    def _split_types(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith("{"):
            return json.loads(value)
        pairs = [item.rpartition(":") for item in _split_commas(value)]
        if not all(name for name, _, _ in pairs):
            raise ValueError("Write it as name:type,name:type, such as zip:category,note:text")
        return {name.strip(): kind.strip() for name, _, kind in pairs}

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        if value is None:
            return None
        value = _DELIMITER_NAMES.get(value.lower(), value)
        if len(value) != 1 or not value.isascii() or value in '"\r\n\0':
            raise ValueError("Give one ASCII character, or tab, comma, semicolon or space")
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        if value is None:
            return None
        try:
            "a".encode(value)
        except (LookupError, ValueError):
            raise ValueError("Name a text encoding, such as utf-8, cp1252 or gbk") from None
        return codecs.lookup(value).name


def _split_commas(text: str) -> list[str]:
    try:
        return [item.strip() for item in next(csv.reader([text], skipinitialspace=True))]
    except csv.Error:
        raise ValueError("Write it on one line, with commas between the items") from None


class Spelling(Resource):
    """How a file wrote the numbers or dates of a column."""

    decimal: DecimalMark | None = None
    """The decimal mark, if the file or an option told it."""
    semicolons: bool = False
    """Whether semicolons separated the cells, which often goes with a decimal comma."""
    unit: str = ""
    """The unit or currency that was dropped from the numbers."""
    fractions: bool | None = None
    """Whether percentages were kept as fractions, as a workbook keeps them. They are stored as it
    shows them: 0.2 as 20. Null in what release 0.1.0 stored."""
    date_order: DateOrder | None = None
    """The order of day, month and year, if the file or an option told it."""
    time_of_day: bool = False
    """Whether the times had no date."""
    zoned: bool | None = None
    """Whether the times had a UTC offset. Null if only some had, or it was not recorded."""

    @property
    def needs_version_2(self) -> bool:
        return bool(self.fractions) or self.time_of_day

    def mismatch(self, trained: "Spelling | None") -> str | None:
        """Why these values cannot stand in for those of `trained`, as a clause."""
        if trained and (
            self._has_other_unit(trained)
            or self.time_of_day != trained.time_of_day
            or {self.zoned, trained.zoned} == {True, False}
        ):
            return f"has {self._holds()}, and training had {trained._holds()}"
        return None

    def _has_other_unit(self, trained: "Spelling") -> bool:
        """Numbers without a unit go with any, unless they may be the fractions of percentages."""
        is_percent = self.unit == "%" and self.fractions is not None
        matters = (self.unit and trained.unit) or is_percent or trained.fractions
        return self.unit != trained.unit and bool(matters)

    def _holds(self) -> str:
        if self.zoned is None and not (self.time_of_day or self.date_order):
            return f"numbers in {self.unit!r}" if self.unit else "plain values"
        offset = {True: " with a UTC offset", False: " without a UTC offset", None: ""}[self.zoned]
        return ("times of day" if self.time_of_day else "dates") + offset


class Column(Resource):
    """A table's column, or the `y` of arrays."""

    name: str
    """Its name."""
    type: ColumnType
    """How it was understood. True and false are categories."""
    format: Literal["messages"] | None = None
    """`messages`: each cell is a chat, or a part of one."""
    lists: bool = False
    """Whether it is a text column whose cells were lists, which are stored as JSON."""
    as_written: str | None = None
    """The column of `data.parquet` that has these cells untouched, for a language model."""
    missing: int
    """The number of missing values."""
    distinct: int
    """The number of different values. From 100,000 on it is a lower bound."""
    whole: bool = False
    """Whether it is a number column with whole numbers only."""
    identifier: bool = False
    """Whether it seems to number or name the rows, and so says nothing about them."""
    values: list[int] | list[str] | None = None
    """The different values, sorted. Null past 10,000, for fractions and times, and when they are
    too long to list."""
    counts: list[int] | None = None
    """How often each of `values` occurs."""
    spelling: Spelling | None = None
    """How a table's numbers or dates were written."""


class ImageFacts(Resource):
    """What is known of a set of images."""

    train_counts: dict[str, int]
    """The training images of each class."""
    validation_counts: dict[str, int]
    """The held-out images of each class that has any."""
    width: int
    """The median width, in pixels, when upright."""
    height: int
    """The median height."""
    grey: bool
    """Whether no image is stored in colour."""
    levels: tuple[float, float] | None = None
    """The values that are black and white in its images of more than 8 bits."""
    held_out_without_class: int = 0
    """The held-out images that have only a table's labels."""

    @property
    def held_out_rows(self) -> int:
        return sum(self.validation_counts.values()) + self.held_out_without_class


class ArrayFacts(Resource):
    """What is known of the arrays `x` and `y`."""

    x_shape: list[int]
    """The shape of `x`, rows first."""
    x_dtype: str
    """numpy's name for its type."""
    y_shape: list[int] | None
    """The shape of `y`; null in a file for prediction. A shape of (N, 1) is stored as (N,)."""
    y_dtype: str | None
    """numpy's name for its type. Labels that are text have a type such as `<U5`."""
    y: Column | None
    """The values of a `y` that has one for each row."""


class ManifestFile(Resource):
    """One file of the stored form."""

    sha256: str
    """The SHA-256 of its content, in hexadecimal."""
    size_bytes: int
    """Its size."""


class Manifest(Resource):
    """All that is needed to check a job against a dataset without reading the data."""

    format_version: Literal[1, 2] = 1
    """The version of the stored form: 2 with `format`, `lists`, `levels`, `fractions`,
    `time_of_day`, or images with columns."""
    kind: DataKind
    """The kind of data."""
    layout: Layout | None = None
    """For a table that a language model can learn from as it is, what its rows are."""
    rows: int
    """The number of rows or images, held-out ones included."""
    columns: list[Column] = []
    """A table's columns, in order."""
    classes: list[str] | None = None
    """The class folders of images, in natural order: 1, 2, 10."""
    images: ImageFacts | None = None
    """More about images."""
    arrays: ArrayFacts | None = None
    """More about arrays."""
    warnings: list[JobWarning] = []
    """What was skipped or assumed, and why."""
    files: dict[str, ManifestFile] = {}
    """The stored files, by name."""
    fingerprint: str | None = None
    """For a folder read in place, the `trainport.images.fingerprint` of its images."""

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())

    def for_language(self) -> "Manifest":
        """The table as a language model sees it: texts as written, by their usual names too."""
        columns = []
        for column in self.columns:
            if column.as_written is None:
                columns.append(column)
                continue
            for name in dict.fromkeys([column.name, column.name.lower()]):
                columns.append(column.model_copy(update={"name": name, "type": "text"}))
        return self.model_copy(update={"columns": columns})

    def column(self, name: str) -> Column | None:
        return next((column for column in self.columns if column.name == name), None)
