"""The link over which a worker serves warm models: two long HTTP bodies of JSON Lines.

    GET  /v1/workers/links/{id}/orders?name&boot        a stream of Order
    POST /v1/workers/links/{id}/replies                 a stream of Reply, once the GET has answered
    GET  the `url` of a StoredFile                      the file

The worker chooses the id. Each order but `Heard`, `Keep` and `End` opens an exchange, which one
`Ended` closes. A link's models and exchanges end with it, so neither side has anything to recover.

A proxy may hold a request back until its body is whole. So a worker that is not `Heard` in time
ends the POST, and sends its replies in short ones from then on.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from trainport.language import GenerationOptions
from trainport.manifest import Manifest
from trainport.protocol import StoredFile
from trainport.ranking import RecommendRequest
from trainport.resources import JobError

PING = b"\n"
PING_SECONDS = 5
SILENCE_SECONDS = 20
MAX_REPLY_BYTES = 2**20
JSON_ROWS_FILE = "inputs.json"
"""For a custom dataset: the inputs as they were sent, in place of a stored form."""

FinishReason = Literal["stop", "length"]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    id: int
    """Of the exchange."""

    def line(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"


class Load(Message):
    """Keep a model warm. `Began` says that it is, and `Ended` that it is no longer."""

    type: Literal["load"] = "load"
    process: str
    """Models with the same one share a process, and the weights of their base model."""
    metadata: StoredFile
    weights: StoredFile | None
    """None for the base of a language model, as it was before the job."""
    bundles: dict[str, StoredFile] = {}
    device: int | None = None


class Predict(Message):
    """The `Output` is JSON Lines, a line for each row in order: `prediction`, for classes
    `probabilities`, for images `file`, and with `keep` an object `kept`."""

    type: Literal["predict"] = "predict"
    model: int
    """The id of its `Load`."""
    manifest: Manifest | None
    """None with `JSON_ROWS_FILE`."""
    contents: dict[str, bytes] = {}
    """The files of a few rows."""
    files: dict[str, StoredFile] = {}
    """Those of many."""
    keep: list[str] = []
    generation: GenerationOptions | None = None


class Recommend(Message):
    """The `Output` is JSON Lines: a `Recommendation` for each user or item, in order."""

    type: Literal["recommend"] = "recommend"
    model: int
    asked: RecommendRequest


class Chat(Message):
    """`Began` accepts the prompt, and each `Output` is more of the answer."""

    type: Literal["chat"] = "chat"
    model: int
    chat: str
    """The messages and the tools, as a JSON list of two."""
    generation: GenerationOptions
    written: list[int] = []
    """The tokens of the answer that a lost worker had already given."""


class Heard(Message):
    """The first of the replies' bytes have arrived."""

    type: Literal["heard"] = "heard"
    id: int = 0


class Keep(Message):
    """This model is an endpoint's, so where room is short the others go first."""

    type: Literal["keep"] = "keep"


class End(Message):
    """Nobody needs this model, or awaits this answer."""

    type: Literal["end"] = "end"


class Began(Message):
    type: Literal["began"] = "began"
    prompt_tokens: int = 0
    memory_bytes: int = 0
    """What the model's process holds now."""


class Output(Message):
    type: Literal["output"] = "output"
    text: str
    tokens: list[int] = []
    """Of a chat: those written since the last output."""


class Ended(Message):
    type: Literal["ended"] = "ended"
    error: JobError | None = None
    """`invalid_input` and `prompt_too_long` blame the request, and `busy` says that there is no
    room for a model. `unloaded` and `crashed` are worth another try."""
    finish_reason: FinishReason = "stop"
    completion_tokens: int = 0


def failed(exchange: int, code: str, message: str) -> Ended:
    return Ended(id=exchange, error=JobError(code=code, message=message))


Order = Load | Predict | Recommend | Chat | Heard | Keep | End
Reply = Began | Output | Ended
ORDER: TypeAdapter[Order] = TypeAdapter(
    Annotated[Order, Field(discriminator="type")], config=ConfigDict(val_json_bytes="base64")
)
REPLY: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="type")])


class Lines:
    """Cuts a body into its lines, without the pings."""

    def __init__(self) -> None:
        self.rest = bytearray()

    def after(self, chunk: bytes) -> list[bytes]:
        self.rest += chunk
        if b"\n" not in chunk:
            return []
        *lines, self.rest = self.rest.split(b"\n")
        return [bytes(line) for line in lines if line]
