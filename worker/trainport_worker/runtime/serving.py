"""What the agent tells a process of warm models. The process answers as `trainport.link` has it."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from trainport.link import Chat, End, Predict, Recommend


class LocalLoad(BaseModel):
    """A `Load` whose files have been fetched."""

    type: Literal["load"] = "load"
    id: int
    metadata: Path
    weights: Path | None
    bundles: dict[str, Path]
    scratch_dir: Path
    data_root: Path | None
    on_gpu: bool


class LocalPredict(Predict):
    paths: dict[str, Path] = {}
    """Where `files` have been fetched to."""


class Threads(BaseModel):
    """How many cores to compute on from now on."""

    type: Literal["threads"] = "threads"
    count: int


LocalOrder = LocalLoad | LocalPredict | Recommend | Chat | End | Threads
LOCAL_ORDER: TypeAdapter[LocalOrder] = TypeAdapter(
    Annotated[LocalOrder, Field(discriminator="type")]
)
