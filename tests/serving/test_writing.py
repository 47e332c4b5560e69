"""A language model's answers in batches and in pieces, held to plain `generate`."""

import itertools
import json
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.support.language import CHATML, plain_answer, user, write_language_model
from trainport import link
from trainport.language import ChatInputs, GenerationOptions
from trainport_worker.programs.serving import language
from trainport_worker.programs.serving.requests import Request

CHATS = [[user("rice " * count)] for count in range(1, 12)]


class Served:
    """A warm model in this process."""

    def __init__(self, folder):
        write_language_model(folder)
        self.folder, self.replies, self._ids = folder, [], itertools.count()
        self.module = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = ChatInputs.model_validate_json(
            f'{{"tokenizer": {self.tokenizer.backend_tokenizer.to_str()}, "special_tokens": {{}}, '
            f'"template": null, "stop_ids": [{self.tokenizer.eos_token_id}], "context_length": 64}}'
        ).model_copy(update={"template": CHATML})
        model = SimpleNamespace(module=self.module, metadata=SimpleNamespace(inputs=inputs))
        self.model = language.Language(model, others_wait=lambda _: False)

    def send(self, reply):
        self.replies.append(reply)

    def ask(self, chat, written=(), **options):
        request = Request(next(self._ids), self, self.folder)
        order = link.Chat(
            id=request.id,
            model=0,
            chat=json.dumps([chat, None]),
            generation=GenerationOptions(**{"max_tokens": 20} | options),
            written=written,
        )
        self.model.chat(order, request)
        return request

    def outputs(self, request):
        while self.model.is_busy:
            self.model.take_turn()
        return [r for r in self.replies if r.id == request.id and isinstance(r, link.Output)]

    def text(self, request):
        return "".join(output.text for output in self.outputs(request))

    def ending(self, request):
        self.outputs(request)
        (ended,) = (r for r in self.replies if r.id == request.id and isinstance(r, link.Ended))
        return ended


@pytest.fixture
def served(tmp_path):
    with torch.no_grad():
        yield Served(tmp_path)


@pytest.mark.parametrize("turn_seconds", [0, 60])
def test_more_chats_than_a_batch_holds_get_what_each_gets_alone(served, monkeypatch, turn_seconds):
    monkeypatch.setattr(language, "_SHORTEST_TURN_SECONDS", turn_seconds)
    monkeypatch.setattr(language, "_TURN_IN_READINGS", 1.5)
    wanted = [plain_answer(served.module, served.folder, chat, 12) for chat in CHATS]
    assert len(set(wanted)) > 1
    requests = [served.ask(chat, max_tokens=12) for chat in CHATS]
    assert list(map(served.text, requests)) == wanted


def test_a_seed_gives_the_draws_of_plain_generate_whatever_comes_with_it(served):
    prompt = served.tokenizer.apply_chat_template(
        CHATS[0], add_generation_prompt=True, return_tensors="pt"
    )
    drawing = {"temperature": 1.5, "top_p": 0.9}
    torch.manual_seed(7)
    (ids,) = served.module.generate(**prompt, max_new_tokens=20, do_sample=True, top_k=0, **drawing)
    wanted = served.tokenizer.decode(ids[prompt["input_ids"].shape[1] :])
    _, request, other = (served.ask(CHATS[0], seed=seed, **drawing) for seed in (None, 7, 8))
    assert served.text(request) == wanted.removesuffix("<|im_end|>") != served.text(other)


def test_no_part_of_a_stop_text_is_sent_and_the_context_ends_an_answer(served):
    whole = served.ask(CHATS[2], max_tokens=1000)
    began, ending = served.replies[0], served.ending(whole)
    assert (ending.finish_reason, began.prompt_tokens + ending.completion_tokens) == ("length", 64)
    pieces = [output.text for output in served.outputs(whole)]
    stop, text = pieces[3][-1] + pieces[4] + pieces[5][0], "".join(pieces)
    cut = served.ask(CHATS[2], stop=[stop, text[:2] + "never"], max_tokens=1000)
    assert (served.text(cut), served.ending(cut).finish_reason) == (text.split(stop)[0], "stop")


def test_an_answer_goes_on_from_the_tokens_of_a_lost_worker(served):
    outputs = served.outputs(served.ask(CHATS[3]))
    rest = served.ask(CHATS[3], written=[token for each in outputs[:4] for token in each.tokens])
    assert served.text(rest) == "".join(each.text for each in outputs[4:]) != ""


def test_an_abandoned_answer_ends_at_its_next_token(served):
    request, calls = served.ask(CHATS[0]), []

    def hang_up(*_):
        calls.append(None)
        request.is_abandoned = len(calls) == 3

    served.module.register_forward_hook(hang_up)
    served.ending(request)
    assert len(calls) == 3


def test_a_chat_that_breaks_the_model_fails_only_itself(served):
    (poison,) = served.tokenizer.encode("#")

    def refuse(_, arguments):
        if arguments[0].shape[1] > 1 and (arguments[0] == poison).any():
            raise RuntimeError("Scripted.")

    wanted = plain_answer(served.module, served.folder, CHATS[0])
    served.module.get_input_embeddings().register_forward_pre_hook(refuse)
    bad, good = served.ask([user("#")]), served.ask(CHATS[0])
    assert "Scripted." in served.ending(bad).error.message
    assert (served.text(good), served.ending(good).error) == (wanted, None)
