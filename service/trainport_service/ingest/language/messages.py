"""Brings a chat's messages and tools into one form, whichever program wrote them."""

import ast
import json
import re
import warnings
from typing import Any

from trainport_service.ingest.intake import shown

Message = dict[str, Any]

MAY_HOLD_MESSAGES = r"""(?is)^\s*\[?\s*\{.*?["'](role|from)["']\s*:"""
MESSAGES_TO_TELL = 3  # The first may have no content, as an empty system prompt has none.
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
# numpy prints an array's items with no commas. A string is matched whole, and so passed over.
_BETWEEN_ITEMS = re.compile(r"""('(?>[^'\\]|\\.)*+'|"(?>[^"\\]|\\.)*+")|\}\s+\{""")
_EXAMPLE = '[{"role": "user", "content": "Hi"}]'


class BadCellError(Exception):
    """Its message completes "The row on line 3 …"."""


def parsed(cell: str) -> Any:
    """The value of a cell of JSON, or of the Python literal that pandas writes."""
    try:
        try:
            return json.loads(cell, strict=False)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
                return ast.literal_eval(
                    _BETWEEN_ITEMS.sub(lambda found: found[1] or "}, {", cell.strip())
                )
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadCellError(f"has {shown(cell)}, which is not valid JSON. Correct it") from None


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def holds_messages(cell: str) -> bool:
    try:
        value = parsed(cell)
    except BadCellError:
        return False
    if isinstance(value, dict):
        value = _by_key(value).get("messages", [value])
    return isinstance(value, list) and any(map(_is_message, value[:MESSAGES_TO_TELL]))


def _is_message(value: Any) -> bool:
    keys = _by_key(value).keys()
    return {"from", "value"} <= keys or ("role" in keys and bool({"content", "tool_calls"} & keys))


def read_chat(value: Any) -> tuple[list[Message], Any]:
    """The messages of a list, of one message, or of OpenAI's `input`; and the latter's tools."""
    fields = _by_key(value)
    if "messages" in fields:
        value = fields["messages"]
    elif fields:
        value = [value]
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadCellError(f"has {shown(as_json(value))}. Give messages, such as {_EXAMPLE}")
    messages = [_message(_by_key(each)) for each in value]
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    for number, call in enumerate(calls, start=1):
        call["id"] = call["id"] or f"call{number:05}"  # Some templates insist on nine characters.
    return messages, fields.get("tools")


def read_history(cell: str) -> list[Message] | None:
    """Earlier turns, as Alpaca's pairs of texts or as messages. None for anything else."""
    try:
        turns = parsed(cell)
    except BadCellError:
        return None
    if holds_messages(cell):
        return read_chat(turns)[0]
    if not isinstance(turns, list):
        return None if turns else []
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
        return None
    return [
        _message(_by_key({"role": role, "content": content}))
        for pair in turns
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = [value] if isinstance(value, dict) else value
    if not isinstance(tools, list) or not all(isinstance(each, dict) for each in tools):
        raise BadCellError(f"has the tools {shown(as_json(value))}. Give a list of objects")
    # ShareGPT lists the bare functions.
    return [
        {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool
        for tool in tools
    ]


def _by_key(value: Any) -> dict[str, Any]:
    fields = value.items() if isinstance(value, dict) else ()
    return {str(key).lower(): each for key, each in fields if each is not None}


def _message(fields: dict[str, Any]) -> Message:
    speaker = str(fields.get("role", fields.get("from", "")))
    if not (role := _ROLES.get(speaker.strip().lower())):
        fault = f"the unknown role {shown(speaker)}" if speaker else "no `role`"
        raise BadCellError(f"has a message with {fault}. Use system, user, assistant or tool")
    content = fields.get("content", fields.get("value", ""))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if speaker.strip().lower() == "function_call":
        content, calls = "", calls or content
    message: Message = {"role": role, "content": _text(content, role)}
    if (weight := fields.get("weight", 1)) not in (0, 1, "0", "1"):
        raise BadCellError(f"has the weight {shown(str(weight))}. Give 0 or 1")
    if not int(weight):
        message["weight"] = 0
    for key in ("name", "tool_call_id", "reasoning_content"):
        if fields.get(key):
            message[key] = str(fields[key])
    calls = parsed(calls) if calls and isinstance(calls, str) else calls
    if calls:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if all(isinstance(part, str) for part in parts) and role != "tool":
        return "".join(parts)
    kinds = [_by_key(part).get("type") for part in parts]
    if all(kind in _TEXT_PARTS for kind in kinds):
        return "".join(str(_by_key(part).get("text", "")) for part in parts)
    # A number, a tool's result or a structured answer.
    is_data = not any(kinds) or (role != "user" and isinstance(content, dict))
    if is_data and not (role == "user" and isinstance(content, list)):
        return as_json(content)
    other = next(kind for kind in kinds if kind not in _TEXT_PARTS)
    fault = f"of the type {shown(str(other))}" if other else "with no `type`"
    raise BadCellError(f"has a part {fault}, and only parts of the type text are read. Remove it")


def _call(value: Any) -> dict[str, Any]:
    call = _by_key(value)
    function = _by_key(call.get("function", call))
    name, arguments = function.get("name"), function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parsed(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise BadCellError(
            f"has the tool call {shown(as_json(value))}. Give it a `name`, and an object as its "
            "`arguments`"
        )
    function = {"name": name, "arguments": arguments}
    return {"id": str(call.get("id", "")), "type": "function", "function": function}
