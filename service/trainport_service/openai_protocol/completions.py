"""A chat's parameters as Trainport's, and its answer as a completion or as chunks."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from trainport.language import MAX_NEW_TOKENS, GenerationOptions
from trainport.refusal import Refusal
from trainport.spec import MAX_SEED
from trainport_service.errors import Rejection
from trainport_service.openai_protocol.replies import (
    ChatChoice,
    ChatCompletion,
    ChatMessage,
    FinishReason,
    TokenUsage,
    ToolCall,
)
from trainport_service.openai_protocol.requests import ChatRequest
from trainport_service.openai_protocol.tool_calls import CallReader, form_of
from trainport_service.serving.chat import Answer
from trainport_service.web.openai_errors import error_of
from trainport_service.web.validation import validated


def options_of(asked: ChatRequest) -> GenerationOptions:
    """Also refuses what would otherwise be passed over on the way to the model."""
    asked.checked()
    if len({asked.max_tokens, asked.max_completion_tokens} - {None}) > 1:
        raise Refusal("max_tokens", "max_completion_tokens is given too. Give only that.")
    if asked.stream_options and not asked.stream:
        raise Refusal("stream_options", "These are for a stream. Set `stream`, or remove them.")
    if asked.stream_options and asked.stream_options.include_obfuscation:
        raise Refusal("stream_options.include_obfuscation", "Chunks are never padded. Remove this.")
    if asked.messages[-1].get("role") == "assistant":
        raise Refusal("messages", "The last is the assistant's, which cannot be gone on with.")
    for number, message in enumerate(asked.messages):
        if message.get("content") is None and message.get("role") != "assistant":
            raise Refusal(f"messages.{number}.content", "This is required. Give the text.")
        if message.get("audio"):
            raise Refusal(f"messages.{number}.audio", "Only text is read. Remove this.")
    for number, tool in enumerate(asked.tools):
        match tool:
            case {"type": "function", "function": {"strict": True}}:
                detail = "The model cannot be held to a schema. Remove this, and check its calls."
                raise Refusal(f"tools.{number}.function.strict", detail)
            case {"type": "function", "function": {"name": str()}}:
                continue
        raise Refusal(f"tools.{number}", 'Give {"type": "function", "function": {"name": ...}}.')
    options = {
        "max_tokens": asked.max_completion_tokens or asked.max_tokens or MAX_NEW_TOKENS,
        # With a top_p of 0, only the likeliest token is left.
        "temperature": asked.temperature if asked.top_p else 0,
        "top_p": asked.top_p or 1,
        "stop": asked.stop,
        "seed": None if asked.seed is None else asked.seed % (MAX_SEED + 1),
    }
    return validated(GenerationOptions, options)


def tools_of(asked: ChatRequest) -> list[dict[str, Any]] | None:
    return asked.tools if asked.tools and asked.tool_choice == "auto" else None


class Completion:
    def __init__(self, asked: ChatRequest, answer: Answer) -> None:
        self._asked = asked
        self._answer = answer
        self._reader = CallReader(form_of(answer.inputs.template)) if tools_of(asked) else None
        self._calls: list[ToolCall] = []
        self._head: dict[str, Any] = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": asked.model,
            "system_fingerprint": answer.job_id,
        }

    async def whole(self) -> ChatCompletion:
        text = "".join([piece async for piece in self._text()])
        message = ChatMessage(
            content=None if self._calls and not text else text, tool_calls=self._calls or None
        )
        choice = ChatChoice(message=message, finish_reason=self._finish_reason())
        return ChatCompletion(**self._head, choices=[choice], usage=self._usage())

    async def chunks(self) -> AsyncIterator[str]:
        """As server-sent events."""
        yield self._delta({"role": "assistant", "content": ""})
        try:
            async for piece in self._text():
                yield self._delta({"content": piece})
        except Rejection as rejection:  # The clients raise this as an `APIError`.
            yield f"data: {error_of(rejection).model_dump_json()}\n\n"
            return
        for index, call in enumerate(self._calls):
            yield self._delta({"tool_calls": [{"index": index} | call.model_dump()]})
        yield self._delta({}, self._finish_reason())
        if self._asked.stream_options and self._asked.stream_options.include_usage:
            yield self._chunk([], self._usage().model_dump())
        yield "data: [DONE]\n\n"

    async def _text(self) -> AsyncIterator[str]:
        async for piece in self._answer:
            if text := self._reader.feed(piece) if self._reader else piece:
                yield text
        if self._reader:
            text, calls = self._reader.finish()
            self._calls = calls if self._asked.parallel_tool_calls else calls[:1]
            if text:
                yield text

    def _finish_reason(self) -> FinishReason:
        reason = self._answer.ending.finish_reason
        return "tool_calls" if self._calls and reason == "stop" else reason

    def _usage(self) -> TokenUsage:
        prompt, new = self._answer.ending.prompt_tokens, self._answer.ending.completion_tokens
        return TokenUsage(prompt_tokens=prompt, completion_tokens=new, total_tokens=prompt + new)

    def _delta(self, delta: dict[str, Any], reason: FinishReason | None = None) -> str:
        return self._chunk([{"index": 0, "delta": delta, "finish_reason": reason}])

    def _chunk(self, choices: list[Any], usage: dict[str, int] | None = None) -> str:
        chunk = {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return f"data: {json.dumps(self._head | chunk)}\n\n"
