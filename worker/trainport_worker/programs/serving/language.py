"""Serves a language model. Answers are written in batches, which are formed anew now and then.

`generate` takes no row into a running batch. So when others wait, a batch ends after its turn, and
its unfinished rows are read again with the next.
"""

import json
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from itertools import chain, islice, zip_longest

from trainport import link
from trainport.language import ChatInputs, GenerationOptions
from trainport_worker.data.chats.template import Chat
from trainport_worker.models.model import Model
from trainport_worker.programs.serving.requests import Request, Rows
from trainport_worker.runtime.serving import LocalPredict
from trainport_worker.tasks.writing import Answer, Prompter, write

MAX_ROWS_AT_ONCE = 8
_MAX_TOKENS_AT_ONCE = 16_384
_SHORTEST_TURN_SECONDS = 0.25
_TURN_IN_READINGS = 5
"""A turn lasts so many times as long as reading its prompts took, which bounds the work lost."""


class _Asker(ABC):
    def __init__(self, request: Request, answers: list[Answer]) -> None:
        self.request = request
        self.answers = deque(answers)

    @abstractmethod
    def pass_on(self) -> None:
        """Send what is new, and end the request after its last answer."""

    @property
    def is_waiting(self) -> bool:
        if self.request.is_abandoned:
            self.request.end()
        return not self.request.has_ended

    def unfinished(self) -> list[tuple["_Asker", Answer]]:
        answers = (answer for answer in self.answers if not answer.finish_reason)
        return [(self, answer) for answer in islice(answers, MAX_ROWS_AT_ONCE)]


class _ForRows(_Asker):
    def __init__(self, request: Request, answers: list[Answer], rows: Rows) -> None:
        super().__init__(request, answers)
        self._rows = rows

    def pass_on(self) -> None:
        while self.answers and self.answers[0].finish_reason:
            answer = self.answers.popleft()
            self._rows.answer([{"prediction": answer.text, "finish_reason": answer.finish_reason}])
        if not self.answers:
            self.request.end()


class _ForStream(_Asker):
    def __init__(self, request: Request, answer: Answer) -> None:
        super().__init__(request, [answer])
        self._sent = len(answer.text), len(answer.ids)

    def pass_on(self) -> None:
        (answer,), request, (characters, tokens) = self.answers, self.request, self._sent
        if text := answer.text[characters:]:
            request.channel.send(link.Output(id=request.id, text=text, tokens=answer.ids[tokens:]))
            self._sent = len(answer.text), len(answer.ids)
        if reason := answer.finish_reason:
            count = len(answer.ids) - answer.prompt_tokens
            request.end(link.Ended(id=request.id, finish_reason=reason, completion_tokens=count))


class Language:
    def __init__(self, model: Model, others_wait: Callable[["Language"], bool]) -> None:
        assert isinstance(model.metadata.inputs, ChatInputs)
        self._module = model.module
        self._prompter = Prompter(model.metadata.inputs)
        self._others_wait = others_wait
        self._askers: list[_Asker] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._askers)

    def predict(self, order: LocalPredict, request: Request) -> None:
        rows, options = Rows(order, request), order.generation or GenerationOptions()
        assert rows.stored is not None
        prompts = self._prompter.of_rows(rows.stored)
        answers = [Answer(prompt, options, self._prompter) for prompt in prompts]
        self._askers.append(_ForRows(request, answers, rows))

    def chat(self, order: link.Chat, request: Request) -> None:
        prompt = self._prompter.of_chat(Chat(*json.loads(order.chat)))
        answer = Answer(prompt, order.generation, self._prompter)
        for token in order.written:
            answer.add(token)
        request.channel.send(link.Began(id=request.id, prompt_tokens=len(prompt)))
        asker = _ForStream(request, answer)
        self._askers.append(asker)
        asker.pass_on()

    def take_turn(self) -> None:
        batch = self._next_batch()
        served = list(dict.fromkeys(asker for asker, _ in batch))
        try:
            self._write(batch)
        except Exception:
            # Each goes on by itself, to find out whose fault it is. It may be only their number.
            for asker, answer in batch:
                if asker.is_waiting and not answer.finish_reason:
                    with asker.request.failing_alone():
                        self._write([(asker, answer)])
        others = [asker for asker in self._askers if asker not in served]
        self._askers = [asker for asker in (*others, *served) if asker.is_waiting]

    def _next_batch(self) -> list[tuple[_Asker, Answer]]:
        """A row from each request in turn."""
        each = [asker.unfinished() for asker in self._askers if asker.is_waiting]
        batch = list(islice(filter(None, chain(*zip_longest(*each))), MAX_ROWS_AT_ONCE))
        while batch[1:] and len(batch) * max(len(a.ids) for _, a in batch) > _MAX_TOKENS_AT_ONCE:
            batch.pop()
        return batch

    def _write(self, batch: list[tuple[_Asker, Answer]]) -> None:
        served = dict.fromkeys(asker for asker, _ in batch)
        began, turn_seconds = time.monotonic(), 0.0

        def goes_on() -> bool:
            nonlocal turn_seconds
            seconds = time.monotonic() - began
            turn_seconds = turn_seconds or max(_SHORTEST_TURN_SECONDS, _TURN_IN_READINGS * seconds)
            for asker in served:
                if asker.is_waiting:
                    asker.pass_on()
            if all(answer.finish_reason or not asker.is_waiting for asker, answer in batch):
                return False
            is_wanted = len(served) < len(self._askers) or self._others_wait(self)
            return seconds < turn_seconds or not is_wanted

        if batch:
            write(self._module, [answer for _, answer in batch], self._prompter.inputs, goes_on)
