"""A language model's answer to a chat, piece by piece as it is written."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from trainport import link
from trainport.language import ChatInputs, GenerationOptions
from trainport.refusal import Refusal
from trainport_service.access.code import Permit
from trainport_service.access.identity import Identity
from trainport_service.errors import Rejection, quoted
from trainport_service.ingest.language.messages import BadCellError, as_json, read_chat, read_tools
from trainport_service.runtime import Runtime
from trainport_service.serving import replicas, targets
from trainport_service.serving.links import Exchange
from trainport_service.serving.state import Target


@dataclass(frozen=True)
class Ending:
    finish_reason: link.FinishReason
    prompt_tokens: int
    completion_tokens: int


class Answer:
    """Iterating gives its text. If its worker is lost, another goes on where that one was."""

    ending: Ending
    """Set once the text has ended."""

    def __init__(
        self, service: Runtime, target: Target, chat: str, options: GenerationOptions
    ) -> None:
        assert isinstance(target.metadata.inputs, ChatInputs)
        self.inputs = target.metadata.inputs
        self.job_id = target.job_id
        self.version = target.endpoint.version if target.endpoint else None
        self._written: list[int] = []
        self._prompt_tokens = 0

        def order(exchange: Exchange, model: int) -> link.Chat:
            return link.Chat(
                id=exchange.id, model=model, chat=chat, generation=options, written=self._written
            )

        self._replies = replicas.ask(service, target, order)

    async def begin(self) -> None:
        try:
            began = await anext(self._replies)
        except replicas.Blamed as fault:
            if fault.code == "prompt_too_long":
                raise Rejection(400, "context_length_exceeded", str(fault)) from None
            raise Refusal("messages", str(fault)) from None
        assert isinstance(began, link.Began)
        self._prompt_tokens = began.prompt_tokens

    async def aclose(self) -> None:
        await self._replies.aclose()

    def __aiter__(self) -> "Answer":
        return self

    async def __anext__(self) -> str:
        async for reply in self._replies:
            if isinstance(reply, link.Output):
                self._written += reply.tokens
                return reply.text
            if isinstance(reply, link.Ended):
                counts = self._prompt_tokens, reply.completion_tokens
                self.ending = Ending(reply.finish_reason, *counts)
        raise StopAsyncIteration


@asynccontextmanager
async def chat(
    service: Runtime,
    caller: Identity,
    model: str,
    messages: list[Any],
    tools: list[Any] | None,
    options: GenerationOptions,
    base: bool = False,
) -> AsyncIterator[Answer]:
    """`model` is a job's id or an endpoint's name. Every refusal comes before the block, and to
    leave the block stops the writing."""
    text = _as_text(messages, tools)
    find = targets.of_job if model.startswith("job_") else targets.of_endpoint
    target = await find(service, model)
    if target.metadata.inputs.kind != "chat":
        detail = f"{quoted(model)} is not a language model. Send its rows to `predict`."
        raise Rejection(409, "not_a_language_model", detail)
    Permit(service, caller).check_code(target.runs_code)
    with service.serving.admitted(target):
        answer = Answer(service, targets.base_of(target) if base else target, text, options)
        async with aclosing(answer):
            await answer.begin()
            yield answer


def _as_text(messages: list[Any], tools: list[Any] | None) -> str:
    field = "messages"
    try:
        read = read_chat(messages)[0]
        field = "tools"
        text = as_json([read, read_tools(tools) if tools else None])
    except BadCellError as error:
        raise Refusal(field, f"This {error}.") from None
    return text.encode(errors="replace").decode()  # JSON can spell half of an emoji.
