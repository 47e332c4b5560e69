"""Datasets, files and predictions: what is asked for, and what the service answers with."""

import json
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, JsonValue, field_validator

from trainport.language import GenerationOptions
from trainport.manifest import ColumnType, DataKind, Layout, ReadOptions
from trainport.resources import JobWarning, Measure, Resource
from trainport.spec import ColumnNames, Name

MAX_JSON_ROWS = 100_000
MAX_PROMPTS = 1000
VALUES_SHOWN = 20

DatasetStatus = Literal["processing", "ready", "failed"]
Format = Literal["json", "csv"]


class FileRequest(Resource):
    """What may accompany a file."""

    model_config = ConfigDict(extra="forbid")

    name: Name | None = None
    """A name for people to read. By default the file's own."""

    @field_validator("name")
    @classmethod
    def _not_blank(cls, name: str | None) -> str | None:
        if name and not "".join(filter(str.isprintable, name)).strip():
            raise ValueError("This is blank. Give a name, or leave it out for the file's own")
        return name


class DatasetRequest(ReadOptions, FileRequest):
    """A dataset's name and place, and how to read it."""

    path: Annotated[str, Field(min_length=1, max_length=4096)] | None = None
    """In place of `file`: a file or folder under the service's `--data-root`."""
    url: Annotated[str, Field(min_length=1, max_length=2000)] | None = None
    """In place of `file`: `s3://BUCKET/KEY` or `hf://datasets/OWNER/NAME/FILE`, under a prefix
    that the service's `--allow-source` names. A folder ends with a slash."""


class PredictOptions(Resource, GenerationOptions):
    """What a prediction's reply should look like, and how a language model writes it."""

    model_config = ConfigDict(extra="forbid")

    keep: ColumnNames = []
    """Columns to copy next to each prediction, as a list or comma-separated."""
    format: Format = "json"
    """CSV has the kept columns, `prediction`, and `probability_LABEL` for each class or a language
    model's `finish_reason`."""
    base: bool = False
    """For a language model: answer with its base model, as that was before the job."""

    @field_validator("keep", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        return ReadOptions(columns=value).columns if isinstance(value, str) else value

    def generation(self) -> GenerationOptions:
        """Its `model_fields_set` are those that were given."""
        given = self.model_fields_set & GenerationOptions.model_fields.keys()
        return GenerationOptions.model_validate({name: getattr(self, name) for name in given})


class PredictRows(PredictOptions):
    """Rows to predict for."""

    inputs: Annotated[list[Any], Field(min_length=1, max_length=MAX_JSON_ROWS)]
    """For a table or ratings, objects by column, with null for a missing value. For text, those
    or bare strings. For arrays, nested lists of numbers. For images, base64 strings or data
    URLs. For a language model, up to 1,000 prompts: strings, objects with `messages` and perhaps
    `tools`, or objects with the training's prompt column."""


class PredictFile(ReadOptions, PredictOptions):
    """What may accompany a file to predict for."""

    @field_validator("stop", mode="before")
    @classmethod
    def _several(cls, value: Any) -> Any:
        """A form has only text, so several come as a JSON list."""
        return json.loads(value) if isinstance(value, str) and value.startswith('["') else value


class Prediction(Resource):
    """The answer for one row. Kept columns are further fields."""

    model_config = ConfigDict(extra="allow")

    prediction: JsonValue
    """The likeliest class, or the number in the target's own units. A language model gives the
    new text, and a custom model any JSON value, such as nested lists."""
    finish_reason: JsonValue = None
    """For a language model: `stop`, or `length` if it ran out of tokens."""
    probabilities: dict[str, Measure] | None = None
    """For classes: the probability of each, by its label."""


class DatasetColumn(Resource):
    """A table's column."""

    name: str
    """Its name."""
    type: ColumnType
    """How it was understood."""
    format: Literal["messages"] | None = None
    """`messages`: each cell is a chat, or a part of one."""
    time_of_day: bool = False
    """Whether it is a `datetime` column of times without a date."""
    missing: int
    """The number of missing values."""
    distinct: int
    """The number of different values. From 100,000 on it is a lower bound."""
    identifier: bool
    """Whether it seems to be an id, which a job leaves out unless it is named."""
    values: list[int] | list[str] | None
    """The different values, if they are at most 20 words or whole numbers."""


class DatasetFacts(Resource):
    kind: DataKind | None = None
    """The kind of data. Like the other facts, it is null until the dataset is ready."""
    layout: Layout | None = None
    """For a table that a language model can learn from as it is, what its rows are."""
    rows: int | None = None
    """The number of rows or images, held-out ones included."""
    size_bytes: int | None = None
    """The room that it takes on the service."""
    columns: list[DatasetColumn] = []
    """A table's columns, in order."""
    classes: list[int] | list[str] | None = None
    """The class folders of images, or the labels in the `y` of arrays."""
    held_out_rows: int | None = None
    """Images: how many lie in a `val` or `test` folder."""
    image_size: list[int] | None = None
    """Images: the median width and height, in pixels."""
    shape: list[int] | None = None
    """Arrays: the shape of one row of `x`."""
    in_place: bool = False
    """Whether workers read it from their own `--data-root`."""
    warnings: list[JobWarning] = []
    """What was skipped or assumed, and why."""


class DatasetError(Resource):
    """Why a dataset could not be read."""

    code: str
    """`invalid_data`, `disk_full` or `interrupted`. More may be added."""
    message: str
    """What is wrong and how to fix it."""
    field: str = "file"
    """The option that would fix it, or else `file`."""


class _Upload(Resource):
    id: str
    """The id by which a job names it."""
    name: str
    """The name that it was given, else the file's own."""
    owner: str
    """Who sent it; `local` on an open service."""
    created_at: datetime
    """When it arrived."""


class Dataset(DatasetFacts, _Upload):
    """A user's own data, and what the service understood of it."""

    status: DatasetStatus
    """Only a dataset that is `ready` can be trained on."""
    path: str | None
    """Where it lies under the data root; null for an upload."""
    url: str | None = None
    """Where it was imported from."""
    error: DatasetError | None
    """Why it failed."""

    @property
    def field_at_fault(self) -> str:
        """Of the request that made it. The reader knows every source as `file`."""
        field = self.error.field if self.error else "file"
        return field if field != "file" else "url" if self.url else "path" if self.path else field


class File(_Upload):
    """A file that jobs can use, such as weights to start from."""

    size_bytes: int
    """Its size."""
    sha256: str
    """The SHA-256 of its content, in hexadecimal."""
