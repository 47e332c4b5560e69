"""`model.json`: all that is needed to rebuild a model and to feed it as training did."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from trainport.spec import ModelSpec, TaskName

Label = int | float | str


class ArrayInputs(BaseModel):
    """Rows of numbers, fed as they are."""

    kind: Literal["arrays"] = "arrays"
    shape: list[int]


class ImageInputs(BaseModel):
    """Square images with values from 0 to 1, less `mean` and over `std` for each channel."""

    kind: Literal["images"] = "images"
    channels: int
    size: int
    mean: list[float]
    std: list[float]

    @property
    def shape(self) -> list[int]:
        return [self.channels, self.size, self.size]


class Card(BaseModel):
    format_version: int = 1
    model: ModelSpec
    task: TaskName
    inputs: Annotated[ArrayInputs | ImageInputs, Field(discriminator="kind")]
    outputs: int
    """One for each class; but one logit for `binary_cross_entropy`, and one for regression."""
    classes: list[Label] | None
    job_id: str | None = None
    epoch: int | None = None
    """The epoch that `model.safetensors` is from."""
    spec: dict[str, Any] | None = None
