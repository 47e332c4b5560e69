"""Writes a chat in a model's template, and finds the assistant's turns in the text.

Few templates mark those turns. So the template is only ever asked what it writes for the start of a
chat, as it would be when the model is used, and the turns are found by comparing those texts.
"""

import json
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from trainport.language import ChatInputs
from trainport_worker.runtime import hub

Message = dict[str, Any]

MAX_TEMPLATE_SECONDS = 10
# Texts that no template and no chat has.
_ANSWER, _MORE = "\ue000answer\ue001", "\ue002"
_PROBE: list[Message] = [{"role": "user", "content": "Hello"}]
_ASKS_THE_TIME = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Unwritable(Exception):
    """The template cannot write this chat. The message says why, in a clause."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


class Passage(NamedTuple):
    text: str
    scored: list[tuple[int, int]]
    """Ranges of characters."""


class Template:
    def __init__(self, inputs: ChatInputs, day: datetime | None = None) -> None:
        """`day` is what the template gets in place of the present."""
        self.tokenizer = hub.chat_tokenizer(inputs)
        if day and inputs.template:
            # transformers passes a template no function, so its calls are replaced in its text.
            self.tokenizer.chat_template = _ASKS_THE_TIME.sub(
                lambda call: json.dumps(day.strftime(call[2]), ensure_ascii=False), inputs.template
            )
        self.backend = self.tokenizer.backend_tokenizer
        self.exists = inputs.template is not None
        self.added = {
            token.content: number
            for number, token in self.backend.get_added_tokens_decoder().items()
            if token.content.strip()
        }
        """The tokens that stand for themselves wherever a text spells them."""
        self._eos: str = self.tokenizer.eos_token or ""

    @cached_property
    def end_of_turn(self) -> str:
        """The token after an answer: the template's own, or else the tokenizer's end of text."""
        return self._closing[1] if self.exists else self._eos

    def markers(self) -> list[int]:
        """The added tokens that the template writes around turns."""
        text = self.passages(Chat([*_PROBE, {"role": "assistant", "content": "Hi"}]))[0].text
        return sorted(number for token, number in self.added.items() if token in text)

    def prompt(self, chat: Chat) -> str:
        """What the model is given to answer."""
        if not self.exists:
            return self.with_bos("".join(message["content"] for message in chat.messages))
        if self._has_generation_prompt:
            return self._write(chat.messages, chat.tools, add_generation_prompt=True)
        # The template is asked with the user's turn last, where some put the system prompt.
        probes = self._write(_PROBE, None), self._up_to_answer(Chat(_PROBE))
        unanswered, lead = (text.rpartition(_PROBE[0]["content"])[2] for text in probes)
        if lead.startswith(unanswered):
            text = self._write(chat.messages, chat.tools) + lead.removeprefix(unanswered)
        else:
            text = self._up_to_answer(chat)
        return text.rstrip(" ")  # A space belongs to the answer's first token.

    def whole_text(self, text: str) -> Passage:
        text = self.with_bos(text.removesuffix(self._eos) + self._eos)
        return Passage(text, [(0, len(text))])

    def passages(self, chat: Chat) -> list[Passage]:
        """Usually one. Where the template rewrites earlier turns, as by dropping their reasoning,
        each answer gets a passage of its own, with the context that it will have in use."""
        passages: list[Passage] = []
        for place, message in enumerate(chat.messages):
            says = message["content"].strip() or message.keys() & {
                "tool_calls",
                "reasoning_content",
            }
            if message["role"] != "assistant" or message.get("weight") == 0 or not says:
                continue
            text, start = self._turn(Chat(chat.messages[:place], chat.tools), message)
            earlier = (
                passages.pop().scored if passages and text.startswith(passages[-1].text) else []
            )
            passages.append(Passage(text, [*earlier, (start, len(text))]))
        return passages

    def _turn(self, before: Chat, answer: Message) -> tuple[str, int]:
        """The text to the end of an answer, and where the answer begins in it."""
        prompt = self.prompt(before) if before.messages else ""
        if not self.exists:
            return prompt + answer["content"] + self._eos, len(prompt)
        text = self._write([*before.messages, answer], before.tools)
        start = _common_length(prompt, text)
        if not before.messages or (start < len(prompt) and start < self._end_of_content(before)):
            # The template writes the earlier turns in another way once they have been answered.
            rewritten = self._up_to_answer(before)
            prompt = prompt or rewritten
            rewritten = rewritten if prompt.endswith(" ") else rewritten.rstrip(" ")
            text, start = prompt + text[_common_length(rewritten, text) :], len(prompt)
        # Templates differ in the white space that they put around reasoning.
        if (
            "".join(answer["content"].split()) not in "".join(text.split())
            and "tool_calls" not in answer
        ):
            raise Unwritable("it leaves out part of the answer, such as its reasoning")
        for call in answer.get("tool_calls") or ():
            if call["function"]["name"] not in text[start:]:
                raise Unwritable("it leaves out tool calls")
        closing, _, kept = self._closing
        return text.removesuffix(closing) + kept if text.endswith(closing) else text.rstrip(), start

    def _end_of_content(self, chat: Chat) -> int:
        *earlier, last = chat.messages
        longer = [*earlier, last | {"content": last["content"] + _MORE}]
        return _common_length(self.prompt(chat), self.prompt(Chat(longer, chat.tools)))

    def _up_to_answer(self, chat: Chat) -> str:
        answered = [*chat.messages, {"role": "assistant", "content": _ANSWER}]
        before, found, _ = self._write(answered, chat.tools).rpartition(_ANSWER)
        if not found:
            raise Unwritable("it leaves out the assistant's answer")
        return before

    @cached_property
    def _closing(self) -> tuple[str, str, str]:
        """What follows a last answer, the token in that which ends the turn, and all up to it."""
        if _PROBE[0]["content"] not in self._up_to_answer(Chat(_PROBE)):
            raise Unwritable("it leaves out the user's turn")
        answered = [*_PROBE, {"role": "assistant", "content": _ANSWER}]
        closing = self._write(answered, None).rpartition(_ANSWER)[2]
        found = [
            (closing.index(token), -len(token), token) for token in self.added if token in closing
        ]
        if not found:
            return closing, self._eos, self._eos
        place, _, token = min(found)
        return closing, token, closing[:place] + token

    @cached_property
    def _has_generation_prompt(self) -> bool:
        return self._write(_PROBE, None, add_generation_prompt=True) != self._write(_PROBE, None)

    def _write(self, messages: Sequence[Message], tools: list[Any] | None, **options: bool) -> str:
        try:
            with _limited_time():
                text: str = self.tokenizer.apply_chat_template(
                    list(messages), tools, tokenize=False, **options
                )
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and fails in any way.
            raise Unwritable(f"it raises {type(error).__name__}: {error!s:.300}") from error
        return text

    def with_bos(self, text: str) -> str:
        return self._bos + text.removeprefix(self._bos)

    @cached_property
    def _bos(self) -> str:
        """Empty unless the tokenizer begins a text with one. A template writes its own."""
        adds_one = self.backend.encode("a").ids[:1] == [self.tokenizer.bos_token_id]
        return self.tokenizer.bos_token if adds_one else ""


@contextmanager
def _limited_time() -> Iterator[None]:
    """Jinja's sandbox lets a template loop for ever, and reading data counts as no stall."""

    def give_up(*_: object) -> None:
        raise TimeoutError(f"one chat took it over {MAX_TEMPLATE_SECONDS} s")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_TEMPLATE_SECONDS, MAX_TEMPLATE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _common_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), len(second))
