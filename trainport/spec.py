"""What a user may ask for: the fields of a job and their limits.

A field left as None is filled in by `trainport.defaults`, which also checks the rules that span
several fields. Docstrings under fields become their descriptions in the OpenAPI document.
"""

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError

from trainport.kinds import LossName, Metric, StrategyOrAuto
from trainport.kinds import Strategy as Strategy
from trainport.kinds import TaskName as TaskName

MAX_DEVICES = 1024
MAX_EPOCHS = 1_000_000
MAX_CLASSES = 10_000
MAX_FEATURES = 20_000
MAX_CODE_CHARACTERS = 200_000
MAX_SEED = 2**32 - 1  # torch's CPU generator reads only 32 bits of a seed.

OptimizerName = Literal["sgd", "adam", "adamw", "muon"]
Precision = Literal["fp32", "tf32", "bf16", "fp16"]
Accelerator = Literal["cuda", "cpu"]
Fit = Literal["crop", "pad", "stretch"]

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$")]
Steps = Annotated[int, Field(ge=1, le=10**9)]
Epochs = Annotated[int, Field(ge=1, le=MAX_EPOCHS)]
BatchSize = Annotated[int, Field(ge=1, le=2**20)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
DeviceCount = Annotated[int, Field(ge=1, le=MAX_DEVICES)]
DeviceIndex = Annotated[int, Field(ge=0, lt=MAX_DEVICES)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0, le=1e9)]
NonNegative = Annotated[float, Field(ge=0, le=1e9)]
ColumnName = Annotated[str, Field(min_length=1, max_length=1000)]
ColumnNames = Annotated[list[ColumnName], Field(max_length=MAX_FEATURES)]
DatasetId = Annotated[str, Field(pattern="^ds_[0-9a-f]{20}$")]
FileId = Annotated[str, Field(pattern="^file_[0-9a-f]{20}$")]
JobId = Annotated[str, Field(pattern="^job_[0-9a-f]{20}$")]
Code = Annotated[str, Field(min_length=1, max_length=MAX_CODE_CHARACTERS)]
Arguments = Annotated[dict[Name, JsonValue], Field(max_length=200)]
Width = Annotated[int, Field(ge=1, le=65_536)]

# An option that only some names take. It is left out of a spec to which it does not apply.
OPTION: Any = Field(default=None, exclude_if=lambda value: value is None)


class Strict(BaseModel):
    """A request body, or a part of one: no unknown field, no NaN, no `true` for a number."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and info.field_name:
            annotation = cls.model_fields[info.field_name].annotation
            if bool not in (annotation, *get_args(annotation)):
                raise PydanticCustomError("stray_boolean", "Input should not be true or false")
        return value


class Part(Strict):
    """A part of a job that may also be written as a bare string."""

    shorthand: ClassVar[str] = "name"

    @classmethod
    def expand(cls, text: str) -> dict[str, str]:
        return {cls.shorthand: text}

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return cls.expand(value) if isinstance(value, str) else value

    @classmethod
    def __get_pydantic_json_schema__(
        cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        schema = handler.resolve_ref_schema(handler(core_schema))
        schema["type"] = ["object", "string"]
        return schema


class CodePart(Part):
    """A part that may be the user's own class. Its `name` is then `custom`, which goes unsaid."""

    model_config = ConfigDict(serialize_by_alias=True)

    code: Code | None = OPTION
    """`custom`: the source text of a Python module that defines the class."""
    bundle: FileId | None = OPTION
    """`custom`, in place of `code`: a zip or tar of a project, sent to `POST /v1/files`."""
    class_: Name | None = Field(default=None, alias="class", exclude_if=lambda name: name is None)
    """`custom`: the name of the class, or of a function that returns an instance. In a bundle it
    follows its module, as in `models.net:Net`. `code` with only one class that fits needs none."""
    args: Arguments | None = OPTION
    """`custom`: the keyword arguments to call it with."""

    @model_validator(mode="before")
    @classmethod
    def _name_custom(cls, value: Any) -> Any:
        is_unnamed = isinstance(value, dict) and not (value.get("name") or value.get("id"))
        if is_unnamed and any(value.get(field) for field in ("code", "bundle", "class")):
            return value | {"name": "custom"}
        return value


class LoraSpec(Strict):
    """A LoRA adapter, which is trained while the model's own weights stay frozen."""

    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    """The rank of each layer's update."""
    alpha: Annotated[int, Field(ge=1, le=2**16)] | None = None
    """The update is scaled by `alpha` over `rank`. By default twice the rank."""
    dropout: Fraction = 0
    """The share of the adapter's inputs that is dropped in training."""
    modules: Annotated[list[Name], Field(min_length=1, max_length=100)] | None = None
    """The ends of the names of the layers to adapt, such as `q_proj`. By default all linear
    layers but the head."""


class ModelSpec(CodePart):
    """The network to train. A bare string is its `name`."""

    name: Name
    """`linear`, `mlp`, `convnet`, `small_cnn`, `fast_cnn`, a torchvision classifier such as
    `resnet18`, `ngram_bag`, `matrix_factorization`, `item_autoencoder`, `huggingface`, `timm` or
    `custom`. `GET /v1/models` lists them."""
    hidden: Annotated[list[Width], Field(min_length=1, max_length=64)] | None = OPTION
    """`mlp`: the width of each hidden layer. `fast_cnn`: that of each stage, which halves the
    images' side."""
    flip_average: bool | None = OPTION
    """`fast_cnn`: answer with the mean for an image and its mirror image. By default true where
    training mirrors the images."""
    dropout: Fraction | None = OPTION
    """`mlp`, `item_autoencoder`: the share that training drops of each hidden layer's outputs, or
    of a user's history, to find it from the rest."""
    batch_norm: bool | None = OPTION
    """`mlp`: whether each hidden layer has BatchNorm."""
    factors: Annotated[int, Field(ge=1, le=1024)] | None = OPTION
    """`matrix_factorization`, `item_autoencoder`: the length of a user's or an item's vector."""
    regularization: NonNegative | None = OPTION
    """`matrix_factorization`: how much the squared length of a rating's two vectors weighs against
    its error."""
    weights: Literal["none", "imagenet"] | FileId | None = OPTION
    """torchvision's models: start from torchvision's ImageNet weights, or from a safetensors file
    sent to `POST /v1/files`. The last layer is replaced to fit the classes."""
    freeze: bool | None = OPTION
    """A model that starts from trained weights: train only its head."""
    repo: Name | None = OPTION
    """`huggingface`, `timm`: a repository such as `distilbert/distilbert-base-uncased` or
    `timm/resnet18.a1_in1k`, with safetensors weights. Its own code is never run."""
    revision: Name | None = OPTION
    """`huggingface`, `timm`: the branch, tag or commit. Once the job starts, the commit that it
    names."""
    lora: LoraSpec | bool | None = OPTION
    """`huggingface`: true, or an adapter's settings. Without it every weight trains."""
    quantize: Literal["int8", "nf4"] | None = OPTION
    """With `lora`: keep the frozen linear layers in 8 or 4 bits."""
    chat_template: Annotated[str, Field(min_length=1, max_length=100_000)] | None = OPTION
    """A language model: the text of a Jinja chat template, in place of the repository's."""

    @property
    def extra(self) -> str | None:
        """The optional part of Trainport that a worker needs for it."""
        return "llm" if self.lora else self.name if self.repo else None


class SplitSpec(Strict):
    """Which rows validate, in place of a random choice. Give one of the two."""

    time: ColumnName | None = OPTION
    """A column of dates or numbers: the latest rows validate. Equal times stay on one side."""
    group: ColumnName | None = OPTION
    """A column such as a patient's id: no value of it is on both sides."""

    @model_validator(mode="after")
    def _has_one(self) -> "SplitSpec":
        if bool(self.time) == bool(self.group):
            raise PydanticCustomError("split_by", "Give either `time` or `group`, with a column")
        return self

    @property
    def column(self) -> str:
        return self.time or self.group or ""


class DatasetSpec(CodePart):
    """The data to train on. A bare string is its `name` or its `id`."""

    @classmethod
    def expand(cls, text: str) -> dict[str, str]:
        return {"id" if text.startswith("ds_") else "name": text}

    name: Name | None = OPTION
    """`synthetic`, `mnist`, `fashion_mnist`, `cifar10`, `cifar100` or `custom`."""
    id: DatasetId | None = OPTION
    """In place of `name`: the id of an upload to `POST /v1/datasets`."""
    limit: Annotated[int, Field(ge=1, le=10**12)] | None = OPTION
    """Keep only a seeded sample of this many training rows."""
    validation: Fraction | Literal["held_out"] | DatasetId | None = None
    """The fraction of the rows to validate on (0 for none), another upload's id, or `held_out` for
    the set's own test part. By default `held_out` where there is one, else 0.1; for `synthetic`,
    0."""
    split_by: SplitSpec | None = OPTION
    """Tables: choose that fraction by time or by group. Rows without a value there are left out."""
    validation_args: Arguments | None = OPTION
    """`custom`: make the held-out part by calling the class again, with these on top of `args`."""
    target: ColumnName | None = OPTION
    """Tables, and images with a table: the column to predict. Required, except for class folders,
    a language model and `ranking`, where it is a row's strength, such as plays; a row with none
    above 0 is seen but not liked."""
    min_target: float | None = OPTION
    """`ranking`: a row is liked if its target is at least this, and otherwise only seen."""
    label_separator: Annotated[str, Field(min_length=1, max_length=10)] | None = OPTION
    """`multilabel`: what stands between the labels in a cell. By default the one of `|`, `;` and
    `,` that the column has. A list needs none, and an empty cell has no label."""
    scale_target: bool | None = OPTION
    """Regression on an upload: whether the model learns the target less its mean and over its
    standard deviation. By default true, but false with a custom loss."""
    exclude: ColumnNames | None = OPTION
    """Tables: columns not to learn from. The job shows the others as `features`."""
    text: ColumnName | None = OPTION
    """Tables: learn from the text in this one column. For `generation`, the column of the chats
    or of the whole texts."""
    prompt: ColumnName | None = OPTION
    """A language model: the column of the prompts, as texts or messages. It is never scored. This
    and the next three are found from the upload's `layout`, where it has one."""
    completion: ColumnName | None = OPTION
    """`generation`: the column of the answers."""
    chosen: ColumnName | None = OPTION
    """`preference`: the column of the better answers."""
    rejected: ColumnName | None = OPTION
    """`preference`: the column of the worse answers."""
    max_length: Annotated[int, Field(ge=2, le=2**20)] | None = OPTION
    """A language model: the most tokens in a row. By default 2,048, or what the model takes."""
    too_long: Literal["truncate", "drop", "error"] | None = OPTION
    """A language model: what becomes of a longer row. By default it loses its end."""
    user: ColumnName | None = OPTION
    """Ratings and ranking: the column of the users. With no `target`, the task is `ranking`."""
    item: ColumnName | None = OPTION
    """Ratings and ranking: the column that says what was rated or chosen."""
    samples: Annotated[int, Field(ge=1, le=10**8)] | None = OPTION
    """`synthetic`: the number of rows (default 1,000). Times `features`, at most 2^28."""
    features: Width | ColumnNames | None = OPTION
    """Tables: the columns to learn from; by default all but ids, free text and the target.
    `synthetic`: the number of inputs in a row (default 10)."""
    classes: Annotated[int, Field(ge=2, le=MAX_CLASSES)] | None = OPTION
    """`synthetic`: the number of classes. Without it the target is a number. `custom`: the
    number of classes, where it is needed and the dataset does not tell."""
    noise: NonNegative | None = OPTION
    """`synthetic`: the standard deviation of the noise added to the linear rule (default 0.1)."""
    image_size: Annotated[int, Field(ge=8, le=2048)] | None = OPTION
    """Images: the side, in pixels, of the square that the model sees. By default that of the
    model's trained weights, else the nearest to the images' own that suits the model."""
    augment: bool | None = OPTION
    """Images: shift and mirror the training images at random. By default only for `fast_cnn`."""
    fit: Fit | None = OPTION
    """Uploaded images: how one that is not square becomes so. `crop`, the default, keeps its
    centre; `pad` and `stretch` keep all of it."""


class LossSpec(CodePart):
    """What training minimises. A bare string is its `name`."""

    name: LossName | None = None
    """By default `cross_entropy` for classification and generation, `mse` for regression,
    `binary_cross_entropy` for multilabel, `dpo` for preference and `softmax` for ranking. A
    `custom` loss is called with the outputs and the targets, and returns one value for each row,
    or for each token."""
    class_weights: (
        Annotated[list[Positive], Field(max_length=MAX_CLASSES)]
        | Annotated[dict[Name, Positive], Field(max_length=MAX_CLASSES)]
        | Literal["balanced"]
        | None
    ) = OPTION
    """`cross_entropy`: one weight for each class in order, weights by label (1 for the rest), or
    `balanced` to weigh each class by the inverse of its share of the training rows."""
    label_smoothing: Fraction | None = OPTION
    """`cross_entropy`: the share of each target that is spread over all classes (default 0;
    for `fast_cnn`, 0.2)."""
    beta: Annotated[float, Field(gt=0, le=100)] | None = OPTION
    """`dpo`: how closely the model is held to what it was at the start (default 0.1)."""
    negatives: Annotated[int, Field(ge=1, le=10**8)] | None = OPTION
    """`softmax`: about how many items a step samples as rivals (default 16,384). If there are no
    more items than this, it takes them all."""


class OptimizerSpec(Part):
    """How the weights are updated. A bare string is its `name`."""

    name: OptimizerName | None = None
    """A named optimizer has torch's defaults. With no name, the model's own optimizer is used.
    `muon` orthogonalises the updates of hidden matrices and filters, and is else `adamw`."""
    lr: NonNegative | None = None
    """The learning rate; under a schedule, its peak."""
    momentum: Fraction | None = OPTION
    """`sgd`, `muon`: the momentum."""
    weight_decay: NonNegative | None = None
    """The L2 penalty; for `adamw` and `muon`, the decoupled decay."""


class ScheduleSpec(Part):
    """How the learning rate changes from step to step. A bare string is its `name`."""

    name: Literal["constant", "cosine", "one_cycle", "step"] = "constant"
    """`cosine` falls to zero. `one_cycle` rises from a 25th of `lr` and falls to nearly zero.
    `step` multiplies the rate by `gamma` every `step_epochs`."""
    warmup_steps: Annotated[int, Field(ge=0, le=10**9)] = 0
    """The steps over which the rate first rises. For `one_cycle`, 0 means 30% of the run."""
    step_epochs: Epochs | None = OPTION
    """`step`: the epochs between two cuts (default: a third of the run)."""
    gamma: Annotated[float, Field(gt=0, le=1)] | None = OPTION
    """`step`: the factor of each cut (default 0.1)."""


class ParallelSpec(Part):
    """Where the job runs and how it is spread. A bare string is its `strategy`."""

    shorthand: ClassVar[str] = "strategy"

    strategy: StrategyOrAuto = "auto"
    """`dp` is DataParallel: one process, a thread for each device. `ddp` is
    DistributedDataParallel: a process for each device. `fsdp` is as `ddp`, but each device holds
    only its part of the weights, the gradients and the optimizer's state. `auto` is `single` on one
    device and `ddp` on more, or `fsdp` where `ddp` would not fit."""
    devices: DeviceCount | Literal["all"] | None = None
    """How many devices in all, or `all` of each of its workers. By default 1, and `all` for `dp`,
    `ddp` and `fsdp`."""
    accelerator: Literal["auto", "cuda", "cpu"] = "auto"
    """The kind of device. `auto` waits for a GPU if a worker that is online has one."""
    workers: Annotated[list[Name], Field(min_length=1, max_length=100)] | None = None
    """The names of the workers that may run the job (default: any)."""
    device_ids: Annotated[list[DeviceIndex], Field(min_length=1, max_length=64)] | None = None
    """Exactly which devices, as indices into a worker's list of devices."""
    nodes: Annotated[int, Field(ge=1, le=64)] = 1
    """`ddp`, `fsdp`: over how many workers the devices are spread, perhaps unequally."""
    min_devices: DeviceCount | None = None
    """`ddp`, `fsdp`: after a worker is lost, go on with what is left if that is at least this many
    devices, on fewer workers if need be. The result stays the same. By default the job waits for
    all."""
    dp_api: Literal["module", "functional"] = "module"
    """`dp` on GPUs: `torch.nn.DataParallel`, or the `torch.nn.parallel.data_parallel` function."""


class EarlyStoppingSpec(Strict):
    """Ends the job, as succeeded, once a metric has stopped improving."""

    metric: Metric = "val_loss"
    """The metric to watch. Losses, errors and perplexity should fall; the others should rise."""
    patience: Epochs = 3
    """Stop after this many validations in a row without a new best."""


class JobSpec(Strict):
    """A training job. Only `dataset` is required."""

    dataset: DatasetSpec
    """The data to train on."""
    model: ModelSpec | None = None
    """The network. By default one that suits the kind of data."""
    task: TaskName | None = None
    """What is predicted. By default text, or whole numbers with at most 20 values, are classes;
    ratings are numbers; lists are for `multilabel`, chats for `generation`, and pairs of answers
    for `preference`. With a custom dataset it may stay null: targets of an integer type are then
    classes."""
    loss: LossSpec = LossSpec()
    """What training minimises."""
    optimizer: OptimizerSpec = OptimizerSpec()
    """How the weights are updated. By default the model's own optimizer."""
    schedule: ScheduleSpec = ScheduleSpec()
    """How the learning rate changes."""
    parallel: ParallelSpec = ParallelSpec()
    """Where the job runs and how it is spread."""

    epochs: Epochs | None = None
    """Passes over the training rows. By default the model's own number."""
    max_steps: Steps | None = OPTION
    """End after this many optimizer steps, inside an epoch too. The schedule spans these steps.
    Without `epochs`, it takes as many as it needs."""
    validate_every_steps: Steps | None = OPTION
    """Validate inside epochs too. The best weights and early stopping follow every validation."""
    log_every_steps: Steps | None = OPTION
    """Make a point of `/steps` at every so many steps. By default a few a second at most."""
    batch_size: BatchSize | None = None
    """Rows in one optimizer step, over all devices together. By default the model's own size."""
    micro_batch_size: BatchSize | None = None
    """The most rows in one forward pass. A batch is cut evenly into micro-batches of at most this
    size. By default one for each rank, fixed when the job first starts."""
    seed: Seed | None = None
    """Decides the first weights, the split, the order of rows, dropout and augmentation. By
    default drawn at random and recorded here."""
    shuffle: bool = True
    """Whether each epoch takes the rows in a new order."""
    precision: Literal[Precision, "auto"] = "fp32"
    """The type that the forward pass computes in. `tf32` is `fp32` with faster, coarser products
    on a GPU that has them, and plain `fp32` elsewhere; a job that leaves this field out gets it,
    unless it is `deterministic`. `auto` is `bf16` where the device has it, else `fp16` on a GPU and
    `fp32` on a CPU."""
    activation_checkpointing: bool | None = OPTION
    """Keep only the input of each block of the model, and compute the rest again in the backward
    pass. It saves memory, takes about a third longer, and leaves the result as it is."""
    compile: bool = False
    """Whether to run the model through `torch.compile`. Not with `dp`."""
    deterministic: bool = False
    """Makes the weights identical to the bit on any number of devices of one type, interrupted or
    not, at some cost in speed. Not with `dp`."""
    max_grad_norm: Positive | None = None
    """Clip the whole batch's gradient to this L2 norm."""
    early_stopping: EarlyStoppingSpec | None = None
    """Stop once a metric no longer improves."""
    init_from: JobId | None = None
    """Start from this job's `model.safetensors`, with its model, its preprocessing and by default
    its seed. If the classes differ, the last layer starts afresh."""

    name: Name | None = None
    """A name for people to read. It need not be unique."""
    tags: Annotated[list[Name], Field(max_length=32)] = []
    """Labels to filter the list of jobs by."""
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0
    """Jobs with a higher priority start first."""
    max_attempts: Annotated[int, Field(ge=1, le=1000)] = 3
    """The job fails once this many attempts have been lost with their worker or process. An error
    in the job itself is never retried."""
    timeout_seconds: Positive | None = None
    """Fail as `timeout`, with a checkpoint, after running for this long over all attempts."""
    stall_seconds: Annotated[float, Field(ge=1, le=1e9)] | None = 600
    """Fail as `stalled` when no step ends for this long; null for never. Time spent fetching data
    or compiling does not count."""
    checkpoint_every_seconds: Annotated[float, Field(ge=0.1, le=1e9)] = 60
    """The time between checkpoints."""
    webhook: Annotated[str, Field(max_length=2000, pattern=r"^https?://[!-~]+$")] | None = None
    """A URL that is sent a signed POST when the job ends."""

    @property
    def runs_code(self) -> bool:
        """Whether any part of the job is the user's own code."""
        return bool(self.custom_parts)

    @property
    def custom_parts(self) -> dict[str, CodePart]:
        parts = {"model": self.model, "dataset": self.dataset, "loss": self.loss}
        return {field: part for field, part in parts.items() if part and part.name == "custom"}


class ResolvedOptimizer(OptimizerSpec):
    name: OptimizerName
    lr: NonNegative
    weight_decay: NonNegative


class ResolvedParallel(ParallelSpec):
    devices: DeviceCount | Literal["all"]


class ResolvedSpec(JobSpec):
    """A job with every default filled in, save those that wait for its hardware or its code."""

    model: ModelSpec
    loss: LossSpec
    optimizer: ResolvedOptimizer
    parallel: ResolvedParallel
    epochs: Epochs
    batch_size: BatchSize
    seed: Seed


class ResumeRequest(Strict):
    """What to change about a job as it resumes. Everything is optional."""

    parallel: ParallelSpec | None = None
    """Changes the job's `parallel`. What is left out stays, except that any of `strategy`,
    `devices`, `device_ids` and `nodes` resets how many devices the job has, and which."""
    epochs: Epochs | None = None
    """A higher total of epochs."""
    max_steps: Steps | None = None
    """A higher total of steps, for a job that has one."""
    micro_batch_size: BatchSize | None = None
    """Another size of the micro-batches, such as smaller ones for more devices. It changes the
    result of a model with BatchNorm or dropout."""
