"""How a language model answers: transformers' `generate`, with options for each row."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainport.language import ChatInputs, GenerationOptions
from trainport.link import FinishReason
from trainport_worker.data.chats.rows import prompt_of, read_rows
from trainport_worker.data.chats.template import Chat, Template, Unwritable
from trainport_worker.runtime import hub
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import LocalDataset

_INCOMPLETE = "\ufffd"


class Prompter:
    """Turns chats and rows into the tokens that the model answers."""

    def __init__(self, inputs: ChatInputs) -> None:
        self.inputs = inputs
        self.template = Template(inputs)

    def of_rows(self, rows: LocalDataset) -> Iterator[list[int]]:
        inputs = self.inputs
        names = ["messages", "history", inputs.column]
        every = (row for some in read_rows(rows, names) for row in some)
        for number, row in enumerate(every, start=1):
            column = "messages" if row.get("messages") else inputs.column
            messages, tools = prompt_of(row, column, has_template=self.template.exists)
            # So that a file of test chats can be sent as it is.
            while messages and messages[-1]["role"] == "assistant":
                messages = messages[:-1]
            if messages and inputs.whole_texts and isinstance(row[column], str):
                yield self._tokens(self.template.with_bos(row[column]), f"Row {number:,}")
            else:
                yield self.of_chat(Chat(messages, tools), f"Row {number:,}")

    def of_chat(self, chat: Chat, name: str = "The chat") -> list[int]:
        try:
            if not chat.messages:
                raise Unwritable("it has no prompt")
            return self._tokens(self.template.prompt(chat), name)
        except Unwritable as error:
            message = f"{name} cannot be given to the model: {error}. Change it."
            raise JobFailure("invalid_input", message) from error

    def _tokens(self, text: str, name: str) -> list[int]:
        ids: list[int] = self.template.backend.encode(text, add_special_tokens=False).ids
        if not ids:
            raise JobFailure("invalid_input", f"{name} has no text to answer. Give it some.")
        if len(ids) >= self.inputs.context_length:
            raise JobFailure(
                "prompt_too_long",
                f"{name} has {len(ids):,} tokens, and the model takes "
                f"{self.inputs.context_length:,} with its answer. Shorten it.",
            )
        return ids


class Answer:
    """One row's text as it grows. What is in `text` never changes."""

    def __init__(self, prompt: list[int], options: GenerationOptions, prompter: Prompter) -> None:
        self.ids = list(prompt)
        self.prompt_tokens = len(prompt)
        self.text = ""
        self.finish_reason: FinishReason | None = None
        self._options = options
        self._prompter = prompter
        self._limit = min(len(prompt) + options.max_tokens, prompter.inputs.context_length)
        # With the token before, so that a leading space is kept or dropped as it is there.
        self._window = len(prompt) - 1, len(prompt)
        self._held = ""
        """Decoded, but perhaps the beginning of a text to stop at."""
        self._generator: torch.Generator | None = None

    @property
    def room(self) -> int:
        return self._limit - len(self.ids)

    @property
    def is_drawn(self) -> bool:
        return self._options.temperature > 0

    def draw(self, scores: Tensor) -> Tensor:
        """From a generator of its own, so that a seed gives one text in any batch."""
        options = self._options
        if self._generator is None:
            generator = self._generator = torch.Generator(scores.device)
            generator.seed() if options.seed is None else generator.manual_seed(options.seed)
        # From the top, so that a tiny temperature does not overflow.
        scores = (scores - scores.max())[None] / max(options.temperature, 1e-30)
        if options.top_p < 1:
            scores = hub.require("transformers").TopPLogitsWarper(options.top_p)(None, scores)
        return torch.multinomial(scores.softmax(-1), 1, generator=self._generator)[0]

    def add(self, token: int) -> None:
        self.ids.append(token)
        ends = token in self._prompter.inputs.stop_ids
        self.finish_reason = "stop" if ends else None if self.room else "length"
        held, stops = self._held + self._decoded(len(self.ids) - ends), self._options.stop
        cut = min((held.index(stop) for stop in stops if stop in held), default=None)
        if cut is not None:
            self.finish_reason = "stop"
        elif self.finish_reason:
            cut = len(held)
        else:
            doubtful = (i for i in range(len(held)) if any(s.startswith(held[i:]) for s in stops))
            cut = next(doubtful, len(held))
        self.text, self._held = self.text + held[:cut], held[cut:]

    def _decoded(self, end: int) -> str:
        """The new text, once it ends in a whole character."""
        start, done = self._window
        before, whole = (
            self._prompter.template.backend.decode(self.ids[start:upto], skip_special_tokens=False)
            for upto in (done, end)
        )
        if whole.endswith(_INCOMPLETE) and not self.finish_reason:
            return ""
        self._window = done, end
        return str(whole).removeprefix(before)


def write(
    model: Any, answers: Sequence[Answer], inputs: ChatInputs, goes_on: Callable[[], bool]
) -> None:
    """Add to the answers until they end, or `goes_on`, which is asked after each token, says no."""
    longest, pad_id = max(len(answer.ids) for answer in answers), inputs.stop_ids[0]
    ids = [[pad_id] * (longest - len(answer.ids)) + answer.ids for answer in answers]
    mask = [[0] * (longest - len(answer.ids)) + [1] * len(answer.ids) for answer in answers]

    def draw(_: Tensor, scores: Tensor) -> Tensor:
        for row, answer in zip(scores, answers, strict=True):
            if answer.is_drawn and not answer.finish_reason:
                row[answer.draw(row)] = torch.inf
        return scores

    def has_ended(rows: Tensor, *_: Any, **__: Any) -> Tensor:
        for token, answer in zip(rows[:, -1].tolist(), answers, strict=True):
            if not answer.finish_reason:
                answer.add(token)
        stops = not goes_on()
        ended = [stops or answer.finish_reason is not None for answer in answers]
        return torch.tensor(ended, device=rows.device)

    # In place of the repository's own, whose penalties and cut-offs nobody asked for.
    model.generation_config = hub.require("transformers").GenerationConfig(
        max_new_tokens=min(max(answer.room for answer in answers), inputs.context_length - longest),
        eos_token_id=inputs.stop_ids,
        pad_token_id=pad_id,
        do_sample=False,
    )
    model.generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        logits_processor=[draw],
        stopping_criteria=[has_ended],
    )
