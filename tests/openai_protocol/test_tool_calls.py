"""An answer gives the same text and calls wherever its pieces are cut."""

import json

import pytest

from trainport.refusal import Refusal
from trainport_service.openai_protocol.tool_calls import CallReader, form_of

TAGGED, LISTED = "tools <tool_call>", "tools [TOOL_CALLS]"
BARE = "tools {{ '\"parameters\": ' }}"
CALL = '{"name": "cook", "arguments": {"dish": "</tool_call> é"}}'
COOK = ("cook", {"dish": "</tool_call> é"})


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("template", "answer", "text", "calls"),
    [
        (TAGGED, "Yes.\n" + f"<tool_call>\n{CALL}\n</tool_call>\n" * 2, "Yes.", [COOK, COOK]),
        (LISTED, f"[TOOL_CALLS] [{CALL}, {CALL}]", "", [COOK, COOK]),
        (BARE, CALL.replace("arguments", "parameters"), "", [COOK]),
        (BARE, f"<|python_tag|>{CALL}", "", [COOK]),
        (TAGGED, "a < b, <tool and <tool_ \n", None, []),
        (TAGGED, f"Cut short <tool_call>{CALL[:20]}", None, []),
        (TAGGED, '<tool_call>{"name": 1}</tool_call>', None, []),
        (TAGGED, "<tool_call>" + "[" * 5000, None, []),
        (BARE, f"Write {CALL}", None, []),
        (BARE, '{"an": "answer in JSON"}', None, []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_calls_are_read_and_all_else_stays_as_it_was_written(template, answer, text, calls, size):
    reader = CallReader(form_of(template))
    early = "".join(reader.feed(answer[at : at + size]) for at in range(0, len(answer), size))
    rest, found = reader.finish()
    assert early + rest == (answer if text is None else text)
    assert [(call.function.name, json.loads(call.function.arguments)) for call in found] == calls


def test_plain_text_is_not_held_back():
    assert [CallReader(form_of(each)).feed("Hello") for each in (TAGGED, BARE)] == ["Hello"] * 2


@pytest.mark.parametrize("template", [None, "{{ messages }}", "tools", f"{TAGGED}<function="])
def test_a_template_whose_calls_cannot_be_read_is_refused(template):
    with pytest.raises(Refusal, match=r"^tools: "):
        form_of(template)
