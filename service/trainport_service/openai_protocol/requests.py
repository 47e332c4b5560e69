"""What OpenAI's clients send. A parameter that cannot be honoured is refused by its name."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from trainport.language import MAX_NEW_TOKENS
from trainport.refusal import Refusal, suggest
from trainport.spec import BatchSize, Epochs, Name, Seed, Strict
from trainport_service.web.validation import dotted

MAX_MESSAGES = 4096
MAX_TOOLS = 128

Auto = Literal["auto"]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]


class _Request(Strict):
    """As in OpenAI's API, null is the same as leaving a parameter out."""

    model_config = ConfigDict(extra="allow")

    unsupported: ClassVar[dict[str, list[Any]]] = {}
    """Each with the values that change nothing, and so pass."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: each for name, each in value.items() if each is not None}
        return value

    def checked(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in self.unsupported:
                advice = suggest(name, type(self).model_fields)
                raise Refusal(dotted([name]), f"Trainport has no such parameter. {advice}")
            if value not in self.unsupported[name]:
                raise Refusal(name, "Trainport cannot honour this parameter. Remove it.")
        return self


class FileForm(Strict):
    """What accompanies a file."""

    purpose: Literal["fine-tune"]
    """Always `fine-tune`."""


class Hyperparameters(Strict):
    """`auto` is Trainport's default for the task."""

    n_epochs: Epochs | Auto | None = None
    """Passes over the training file."""
    batch_size: BatchSize | Auto | None = None
    """Rows in one optimizer step."""
    learning_rate_multiplier: Annotated[float, Field(gt=0, le=1000)] | Auto | None = None
    """Scales the default learning rate."""


class DpoHyperparameters(Hyperparameters):
    """`auto` is Trainport's default for preference pairs."""

    beta: Annotated[float, Field(gt=0, le=100)] | Auto | None = None
    """How closely the model is held to what it was at the start."""


class SupervisedMethod(Strict):
    """Training on the assistant's turns."""

    hyperparameters: Hyperparameters | None = None
    """Its settings."""


class DpoMethod(Strict):
    """Training on pairs of a better and a worse answer."""

    hyperparameters: DpoHyperparameters | None = None
    """Its settings."""


class FineTuningMethod(Strict):
    """How a model is tuned."""

    type: Literal["supervised", "dpo"]
    """Which of the other two fields applies."""
    supervised: SupervisedMethod | None = None
    """For `supervised`."""
    dpo: DpoMethod | None = None
    """For `dpo`."""


class FineTuningRequest(_Request):
    """A job that tunes a language model, by default with LoRA."""

    unsupported = {"integrations": [[]]}

    model: Annotated[str, Field(min_length=1, max_length=1000)]
    """A repository on the Hugging Face Hub, or an earlier `fine_tuned_model` or job's id."""
    training_file: Name
    """The id of a file, or of a dataset."""
    validation_file: Name | None = None
    """The same, to validate on. The weights with the lowest validation loss are then kept."""
    method: FineTuningMethod | None = None
    """By default `supervised`."""
    hyperparameters: Hyperparameters | None = None
    """The older place of the method's own."""
    suffix: Annotated[str, Field(max_length=64, pattern=r"^[^\x00-\x1f\x7f]*$")] = ""
    """Part of the tuned model's name, and the name of the job."""
    seed: Seed | None = None
    """By default drawn at random."""
    metadata: Metadata | None = None
    """Up to 16 pairs of texts, by which jobs can be listed."""
    trainport: dict[str, Any] = {}
    """Any fields of a job's spec, such as `{"parallel": "ddp", "model": {"lora": false}}`."""


class StreamOptions(Strict):
    """What else a stream holds."""

    include_usage: bool | None = None
    """Add a last chunk with `usage` and no choices."""
    include_obfuscation: bool | None = None
    """Only false: chunks are never padded."""


class ChatRequest(_Request):
    """A chat for a model to answer."""

    unsupported = {
        "audio": [],
        "frequency_penalty": [0],
        "function_call": ["none"],
        "functions": [[]],
        "logit_bias": [{}],
        "logprobs": [False],
        "metadata": [{}],
        "modalities": [["text"]],
        "moderation": [],
        "n": [1],
        "prediction": [],
        "presence_penalty": [0],
        "prompt_cache_options": [{}],
        "prompt_cache_retention": ["in_memory"],
        "reasoning_effort": [],
        "response_format": [{"type": "text"}],
        "service_tier": ["auto", "default"],
        "store": [False],
        "top_logprobs": [0],
        "verbosity": ["medium"],
        "web_search_options": [],
    }

    model: Annotated[str, Field(min_length=1, max_length=1000)]
    """A `fine_tuned_model`, a job's id or an endpoint's name."""
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    """The chat so far, as text."""
    max_completion_tokens: Annotated[int, Field(ge=1, le=MAX_NEW_TOKENS)] | None = None
    """The most new tokens. By default the limit, or what the model's context has room for."""
    max_tokens: Annotated[int, Field(ge=1, le=MAX_NEW_TOKENS)] | None = None
    """Its older name."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    """0 always takes the likeliest token."""
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    """Draw only from the likeliest tokens that together have this probability."""
    stop: str | list[str] = []
    """A text, or up to 16, at which the answer ends."""
    seed: int | None = None
    """Makes the draws repeat."""
    stream: bool = False
    """Answer in server-sent events."""
    stream_options: StreamOptions | None = None
    """Only with `stream`."""
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] = []
    """Functions that the model may call, if its template has them."""
    tool_choice: Literal["auto", "none"] = "auto"
    """With `none` the model is not shown the tools. A call cannot be forced."""
    parallel_tool_calls: bool = True
    """If false, only an answer's first call is given."""
    user: str | None = None
    """A label that has no bearing on the answer."""
    safety_identifier: str | None = None
    """Likewise."""
    prompt_cache_key: str | None = None
    """Likewise."""
