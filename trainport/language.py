"""The shapes that language models add: their preprocessing, its preview, and how they write."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from trainport.spec import Seed, Strict

MAX_NEW_TOKENS = 8192
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class ChatInputs(BaseModel):
    """The part of `model.json` that turns chats and prompts into a language model's tokens."""

    kind: Literal["chat"] = "chat"
    tokenizer: dict[str, Any]
    """A `tokenizer.json`."""
    special_tokens: dict[str, str]
    template: str | None
    """The chat template. Without one, a prompt and its completion are simply joined."""
    stop_ids: list[int]
    """The tokens that end an answer. The first is the one that training scored."""
    untrained_ids: list[int] = []
    """The template's tokens, if the base model was not trained on it. An adapter trains these."""
    context_length: int
    max_length: int = 0
    """Where training cut its rows."""
    column: str = "messages"
    """The column that held the chats, the prompts or the texts."""
    whole_texts: bool = False
    """The model learnt plain texts, so it goes on with a prompt and does not answer it."""


class GenerationOptions(Strict):
    """How a language model writes."""

    max_tokens: Annotated[int, Field(ge=1, le=MAX_NEW_TOKENS)] = 256
    """The most new tokens for each input."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    """0 always takes the likeliest token. Higher values draw more freely."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Draw only from the likeliest tokens that together have this probability."""
    stop: Annotated[
        list[_Stop],
        Field(max_length=16),
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = []
    """A text, or several, at which the answer ends. It is not part of the answer."""
    seed: Seed | None = None
    """Makes the draws repeat."""


class _Shown(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Span(_Shown):
    """A stretch of a row's tokens."""

    text: str
    """As the model sees it, special tokens included."""
    scored: bool
    """Whether the loss counts these tokens."""


class Preview(_Shown):
    """What a language model would be trained on. The counts are of the whole upload."""

    rows: list[list[Span]]
    """The first training rows. A preference pair gives two: the chosen, then the rejected."""
    tokens: int
    """All tokens, after truncation."""
    scored_tokens: int
    """Those that the loss counts."""
    longest: int
    """The tokens of the longest row, before truncation."""
    max_length: int
    """`dataset.max_length`, or its default for this model."""
    too_long: int
    """The rows that are longer than that."""
