"""What OpenAI's clients read. Times are seconds since 1970."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeVar

from trainport.resources import JobStatus, Resource
from trainport_service.openai_protocol.requests import FineTuningMethod, Hyperparameters

FinishReason = Literal["stop", "length", "tool_calls"]
TuningStatus = Literal["validating_files", "queued", "running", "succeeded", "failed", "cancelled"]


def seconds(time: datetime) -> int:
    return int(time.timestamp())


class _Object(Resource):
    id: str
    """Its id."""


Listed = TypeVar("Listed", bound=_Object)


class OpenAIList(Resource, Generic[Listed]):
    """One page of a list."""

    object: Literal["list"] = "list"
    """Its kind."""
    data: list[Listed]
    """The items."""
    first_id: str | None
    """Of the first item."""
    last_id: str | None
    """Of the last. Pass it as `after` for the next page."""
    has_more: bool
    """Whether more follow."""

    @classmethod
    def of(cls, items: Sequence[Listed], limit: int | None = None) -> Self:
        """One item more than `limit` shows that more follow."""
        data = list(items[:limit])
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return cls(data=data, first_id=first, last_id=last, has_more=len(items) > len(data))


class Deleted(_Object):
    """What is gone."""

    object: Literal["file", "model"]
    """Its kind."""
    deleted: bool = True
    """Always true."""


class FileObject(_Object):
    """A file to tune on, or the curve of a job that succeeded."""

    object: Literal["file"] = "file"
    """Its kind."""
    bytes: int
    """Its size."""
    created_at: int
    """When it was made."""
    filename: str
    """Its name."""
    purpose: Literal["fine-tune", "fine-tune-results"]
    """What it is for."""
    status: Literal["uploaded", "processed", "error"]
    """`uploaded` while it is being read."""
    status_details: str | None = None
    """The error, or the reader's warnings."""


class FineTuningError(Resource):
    """Why a job failed."""

    code: str
    """As in the job's own `error`."""
    message: str
    """What happened and what to do about it."""
    param: str | None
    """The parameter at fault, where one is."""


class OwnStatus(Resource):
    """What OpenAI's statuses cannot say."""

    status: JobStatus
    """As in `GET /v1/jobs/{id}`."""
    status_reason: str | None
    """What the job waits for."""


class FineTuningJob(_Object):
    """An ordinary job, under the same id."""

    object: Literal["fine_tuning.job"] = "fine_tuning.job"
    """Its kind."""
    model: str
    """What it began from."""
    fine_tuned_model: str | None
    """The name to chat with, once it has succeeded."""
    organization_id: str
    """Its owner."""
    status: TuningStatus
    """A paused job shows as `queued`, as OpenAI's clients know no other word."""
    trainport: OwnStatus
    """Trainport's own status."""
    error: FineTuningError | None
    """Why it failed."""
    training_file: str
    """As it was given."""
    validation_file: str | None
    """As it was given."""
    result_files: list[str]
    """Its curve as CSV, once it has succeeded."""
    method: FineTuningMethod
    """With each `auto` decided."""
    hyperparameters: Hyperparameters
    """The method's, in their older place."""
    seed: int
    """As given or drawn."""
    metadata: dict[str, str] | None
    """As it was given."""
    trained_tokens: int | None
    """Over all epochs, once it has succeeded."""
    created_at: int
    """When it was submitted."""
    estimated_finish: int | None
    """While it runs."""
    finished_at: int | None
    """When it ended."""


class FineTuningEvent(_Object):
    """One of a job's events."""

    object: Literal["fine_tuning.job.event"] = "fine_tuning.job.event"
    """Its kind."""
    created_at: int
    """When it was stored."""
    level: Literal["info", "warn", "error"] = "info"
    """How grave it is."""
    message: str
    """For people."""
    type: Literal["message", "metrics"] = "message"
    """`metrics` has `data`."""
    data: dict[str, Any] = {}
    """`step`, `total_steps` and `train_loss`."""


class FineTuningCheckpoint(_Object):
    """The weights that a job has kept."""

    object: Literal["fine_tuning.job.checkpoint"] = "fine_tuning.job.checkpoint"
    """Its kind."""
    created_at: int
    """When they were stored."""
    fine_tuned_model_checkpoint: str
    """The name to chat with."""
    fine_tuning_job_id: str
    """The job."""
    step_number: int
    """The step that they are from."""
    metrics: dict[str, float]
    """What was measured there."""


class ModelObject(_Object):
    """A tuned model, or an endpoint that serves a language model."""

    object: Literal["model"] = "model"
    """Its kind."""
    created: int
    """When it was made."""
    owned_by: str
    """Its owner."""


class FunctionCall(Resource):
    """A function and its arguments."""

    name: str
    """The function."""
    arguments: str
    """A JSON object, as text."""


class ToolCall(_Object):
    """The model asks for a function to be called."""

    type: Literal["function"] = "function"
    """Its kind."""
    function: FunctionCall
    """The call."""


class ChatMessage(Resource):
    """The model's answer."""

    role: Literal["assistant"] = "assistant"
    """Who speaks."""
    content: str | None
    """Null if there are only calls."""
    tool_calls: list[ToolCall] | None = None
    """Null if there are none."""
    refusal: None = None
    """Always null."""


class ChatChoice(Resource):
    """The one answer."""

    index: int = 0
    """Always 0."""
    message: ChatMessage
    """The answer."""
    finish_reason: FinishReason
    """Why it ended."""
    logprobs: None = None
    """Always null."""


class TokenUsage(Resource):
    """Counts of tokens."""

    prompt_tokens: int
    """Of the chat in its template."""
    completion_tokens: int
    """Those that the model wrote."""
    total_tokens: int
    """Both."""


class ChatCompletion(_Object):
    """A whole answer."""

    object: Literal["chat.completion"] = "chat.completion"
    """Its kind."""
    created: int
    """When it was begun."""
    model: str
    """As it was given."""
    system_fingerprint: str
    """The id of the job that answered, which changes with an endpoint's version."""
    choices: list[ChatChoice]
    """One."""
    usage: TokenUsage
    """What it took."""
