"""Finds the tool calls in an answer as it is written, for templates that write them as JSON.

transformers has a parser, but it needs a `response_template`, which the job's `model.json` does not
hold and which many repositories lack. So the form is told from the chat template that was trained.
"""

import json
import secrets
from dataclasses import dataclass
from typing import Any

from trainport.refusal import Refusal
from trainport_service.openai_protocol.replies import FunctionCall, ToolCall


@dataclass(frozen=True)
class Form:
    sign: str
    """A template that holds this writes its calls in this form."""
    opening: str
    closing: str = ""
    is_whole_answer: bool = False
    """The opening is optional, and the calls never follow any text."""


_FORMS = (
    Form("<tool_call>", "<tool_call>", "</tool_call>"),  # Hermes, Qwen 2.5 and 3, Granite 4
    Form("[TOOL_CALLS]", "[TOOL_CALLS]"),  # Mistral Nemo
    Form(""" '"parameters": ' """, "<|python_tag|>", is_whole_answer=True),  # Llama 3
)
# These share an opening with one of the forms, and go on in something other than JSON.
_OTHER_SIGNS = ("<function=", "<arg_key>", "<invoke", "[ARGS]")


def form_of(template: str | None) -> Form:
    if not template or "tools" not in template:
        raise Refusal("tools", "This model's chat template has no place for tools. Remove them.")
    if not any(sign in template for sign in _OTHER_SIGNS):
        for form in _FORMS:
            if form.sign in template:
                return form
    raise Refusal(
        "tools",
        "Trainport cannot read the form in which this model's template writes calls. Remove the "
        "tools, or use the job's `predict`, which gives the text as it was written.",
    )


class CallReader:
    """Lets text through until a call may begin, and holds back the rest until the answer's end."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self._held = ""
        self._has_text = False

    def feed(self, piece: str) -> str:
        """What is now known to be text."""
        held, opening = self._held + piece, self._form.opening
        if self._form.is_whole_answer:
            start = held.lstrip()
            may_call = start.startswith(("{", opening)) or opening.startswith(start)
            end = 0 if may_call and not self._has_text else len(held)
        elif opening in held:
            end = held.index(opening)
        else:
            tails = range(max(0, len(held) - len(opening)), len(held) + 1)
            end = next(place for place in tails if opening.startswith(held[place:]))
        text = held[:end].rstrip()  # White space before a call is the template's.
        self._held = held[len(text) :]
        self._has_text |= bool(text)
        return text

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The last of the text, and the calls. What is not wholly calls stays text."""
        rest, values = self._held.strip(), []
        try:
            while rest.startswith(self._form.opening) or (rest and self._form.is_whole_answer):
                rest = rest.removeprefix(self._form.opening).lstrip()
                value, end = json.JSONDecoder().raw_decode(rest)
                values += value if isinstance(value, list) else [value]
                rest = rest[end:].lstrip().removeprefix(self._form.closing).lstrip()
            calls = list(map(_call, values))
        except (ValueError, RecursionError):
            calls = []
        return (rest, calls) if calls else (self._held, [])


def _call(value: Any) -> ToolCall:
    match value:
        case {"name": str(name), "arguments": dict(given)} | {
            "name": str(name),
            "parameters": dict(given),
        }:
            function = FunctionCall(name=name, arguments=json.dumps(given))
            # Mistral's template takes only ids of nine letters and digits.
            return ToolCall(id=secrets.token_hex(5)[:9], function=function)
    raise ValueError("not a call")
