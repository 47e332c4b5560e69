"""`model.json`: all that is needed to rebuild a model and to feed it as training did."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_serializer

from trainport.language import ChatInputs
from trainport.manifest import ColumnType, Spelling
from trainport.spec import Fit, ModelSpec, TaskName

FORMAT_VERSION = 2

Label = int | str


class ArrayInputs(BaseModel):
    """Rows of numbers, fed as they are."""

    kind: Literal["arrays"] = "arrays"
    shape: list[int]
    constant: dict[int, float] = {}
    """In flat rows, the places that had one value in all of training. They are given that value."""


class ImageInputs(BaseModel):
    """Square images with values from 0 to 1, less `mean` and over `std` for each channel."""

    kind: Literal["images"] = "images"
    channels: int
    size: int
    mean: list[float]
    std: list[float]
    grey: bool = False
    """Whether colour is taken out first."""
    crop_size: int
    """The side of the square that `fit` makes of an image. Then it is scaled to `size`."""
    fit: Fit = "crop"
    """`crop` keeps the central square; `pad` adds bars of the colour `mean`."""
    crop_share: float = 1
    """With `crop`, the share of the shorter side that is kept."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    levels: tuple[float, float] | None = None
    """The values that are black and white in an image of more than 8 bits."""

    @property
    def shape(self) -> list[int]:
        return [self.channels, self.size, self.size]


class NumberFeature(BaseModel):
    """A number, or a time in seconds since 1970. A missing value becomes `center`."""

    name: str
    type: Literal["number", "datetime"]
    center: float
    scale: float
    bounds: tuple[float, float] | None = None
    """The standardised value is kept within these."""
    edges: list[float]
    """Between each two, one more input rises from 0 to 1."""
    flags_gaps: bool
    """Whether one more input says that there was a missing value."""
    cycles: list[float] = []
    """Periods in seconds. For each, two more inputs are the time's sine and cosine."""
    constant: Literal["value", "missing"] | None = None
    """What every cell is taken to be, as training saw nothing else: `center`, or missing. With
    `value` and `flags_gaps`, a missing value stays one."""

    @property
    def width(self) -> int:
        return 1 + max(0, len(self.edges) - 1) + self.flags_gaps + 2 * len(self.cycles)


class CategoryFeature(BaseModel):
    """One input for each value; null stands for a missing one. Any other value gives all zeros."""

    name: str
    type: Literal["category"] = "category"
    values: list[str | None]
    constant: bool = False
    """Whether every cell is taken to be the one value that training saw."""

    @property
    def width(self) -> int:
        return len(self.values)


class TableInputs(BaseModel):
    """The inputs of all features, side by side."""

    kind: Literal["table"] = "table"
    features: list[Annotated[NumberFeature | CategoryFeature, Field(discriminator="type")]]

    @property
    def shape(self) -> list[int]:
        return [sum(feature.width for feature in self.features)]


class NgramInputs(BaseModel):
    """A text's distinct words and pairs of words, as ids from 1, with their weights."""

    kind: Literal["ngrams"] = "ngrams"
    column: str
    token_pattern: str
    """Finds the words in the text, once that is in NFKC form and case-folded."""
    vocabulary: list[str]
    idf: list[float]
    """The weight of each entry. A text's weights are scaled to a length of 1."""


class TokenInputs(BaseModel):
    """A text's token ids and attention mask."""

    kind: Literal["tokens"] = "tokens"
    column: str
    tokenizer: dict[str, Any]
    """A `tokenizer.json`, with truncation set."""
    pad_id: int


class RatingInputs(BaseModel):
    """A user's and an item's place in these lists, from 1; 0 for one that is not in them."""

    kind: Literal["ratings"] = "ratings"
    user_column: str
    item_column: str
    users: list[str]
    items: list[str]


class InteractionInputs(RatingInputs):
    """A user's items, by their places in `items`. The histories are stored with the weights."""

    kind: Literal["interactions"] = "interactions"  # type: ignore[assignment]


class InputTensor(BaseModel):
    name: str
    dtype: str
    shape: list[int]
    """Of one row, as the dataset's first rows had it."""


class CustomInputs(BaseModel):
    """The `x` of a custom dataset: one tensor, a tuple of them, or a dict."""

    kind: Literal["custom"] = "custom"
    form: Literal["tensor", "tuple", "dict"]
    tensors: list[InputTensor]

    @property
    def shape(self) -> list[int]:
        return self.tensors[0].shape


Inputs = (
    ArrayInputs
    | ImageInputs
    | TableInputs
    | NgramInputs
    | TokenInputs
    | RatingInputs
    | InteractionInputs
    | CustomInputs
    | ChatInputs
)


class TargetScale(BaseModel):
    """A prediction is the model's output times `std` plus `mean`, kept within any `bounds`."""

    mean: float = 0
    std: float = 1
    bounds: tuple[float, float] | None = None


class ModelMetadata(BaseModel):
    format_version: int = FORMAT_VERSION
    model: ModelSpec
    task: TaskName
    outputs: int
    """One for each class or label; but one logit for two classes with `binary_cross_entropy`, and
    one for regression."""
    classes: list[Label] | None
    raw_outputs: bool = False
    """The outputs are neither scores of classes nor one number, and are predicted as they are."""
    target: TargetScale = TargetScale()
    target_means: list[float] | None = None
    """Over the training rows: each class's or label's share, or the mean number. A report's
    baseline comes from these."""
    job_id: str | None = None
    epoch: int | None = None
    """The epoch that `model.safetensors` is from."""
    step: int | None = None
    """And the optimizer step."""
    spec: dict[str, Any] | None = None
    columns: dict[str, ColumnType] = {}
    """The columns that a table for prediction must have."""
    spellings: dict[str, Spelling] = {}
    """How the training's file wrote the numbers and dates in those columns."""
    config: dict[str, Any] | None = None
    """`huggingface`, `timm`: the model's `config.json`."""
    inputs: Annotated[Inputs, Field(discriminator="kind")]

    @field_serializer("format_version")
    def _lowest_version(self, version: int) -> int:
        """A model that uses nothing of version 2 stays open to the release that reads only 1."""
        is_newer = any(spelling.needs_version_2 for spelling in self.spellings.values())
        if isinstance(self.inputs, ImageInputs):
            is_newer = self.inputs.levels is not None or self.inputs.fit != "crop"
            is_newer |= (self.inputs.crop_share, self.inputs.interpolation) != (1, "bilinear")
            is_newer |= self.model.name in ("fast_cnn", "timm")
        elif isinstance(self.inputs, ArrayInputs):
            is_newer = bool(self.inputs.constant)
        elif isinstance(self.inputs, TableInputs):
            is_newer |= any(feature.constant for feature in self.inputs.features)
        is_newer |= isinstance(self.inputs, ChatInputs | InteractionInputs) or bool(self.model.lora)
        is_newer |= self.task == "multilabel"
        return 1 if version == 2 and not is_newer else version

    @property
    def shape(self) -> list[int]:
        """Of one row's input, for the models that take one tensor of a fixed shape."""
        assert isinstance(self.inputs, ArrayInputs | ImageInputs | TableInputs | CustomInputs)
        return self.inputs.shape
