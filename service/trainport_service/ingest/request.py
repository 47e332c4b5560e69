"""What the service and its reading process tell each other."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from trainport.manifest import Manifest, ReadOptions, Spelling
from trainport.resources import FieldError
from trainport_service.ingest.limits import MEMORY_BYTES

REQUEST_FILE = "request.json"


class IngestRequest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    source: Path
    """A file, or a folder that is read in place. It is never changed."""
    filename: str
    """What the user calls it. It appears in messages and never decides the format."""
    output: Path
    """The folder for the stored form. It is made if need be, and gets no file on a refusal."""
    options: ReadOptions = ReadOptions()
    """For prediction, `types` holds the training's column types."""
    purpose: Literal["training", "prediction"] = "training"
    column_names: list[str] = []
    """For prediction: the training's columns, which tell a header from a row."""
    categories: dict[str, list[str]] = {}
    """For prediction: the training's categories, which tell `NA` from a missing value."""
    spellings: dict[str, Spelling] = {}
    """For prediction: how the training's numbers and dates were written."""
    prompt_column: str | None = None
    """For a language model's prediction: the column that training took its prompts from."""
    memory_bytes: int = MEMORY_BYTES
    seconds: float | None = None
    """The time allowed; by default the limit for a file or a folder."""


class Outcome(BaseModel):
    """The child's answer. Exactly one field is set."""

    manifest: Manifest | None = None
    refusal: FieldError | None = None
    disk_errno: int | None = None
