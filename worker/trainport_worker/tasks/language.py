"""What the tasks of language models share: the trial of packing, and writing text."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainport.language import ChatInputs, GenerationOptions
from trainport_worker.data.chats.dataset import TokenDataset
from trainport_worker.data.chats.packing import pack
from trainport_worker.data.chats.rows import prompt_of, read_rows
from trainport_worker.data.chats.template import Chat, Template, Unwritable
from trainport_worker.data.chats.tokens import Sequence
from trainport_worker.data.source import Data
from trainport_worker.models.huggingface.language import LanguageModel
from trainport_worker.models.model import Model
from trainport_worker.runtime import hub
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure, is_out_of_memory
from trainport_worker.runtime.messages import ModelRequest
from trainport_worker.runtime.precision import in_precision
from trainport_worker.tasks.task import Task

_EXCERPT_TOKENS = 8
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
# Of the mean difference between log-probabilities. A row that sees another differs by far more.
_TOLERANCE_IN_FP32, _TOLERANCE_WITH_FEWER_BITS = 1e-4, 0.1
_TOLERANCE_OF_NEIGHBOURS = 0.05
_PROMPTS_AT_ONCE = 8


class LanguageTask(Task):
    def __init__(self, data: Data, context: Context) -> None:
        super().__init__(data, context)
        assert isinstance(data.inputs, ChatInputs)
        self.inputs = data.inputs
        self.data = data
        self.context = context

    def inspect(self, model: Model) -> None:
        """Pack only if that gives what the model itself does. Recurrent layers would not."""
        assert isinstance(model, LanguageModel)
        sequences = self._trial_sequences(model)
        model.module.eval()
        with torch.no_grad():
            wanted = torch.cat([self._own_scores(model, sequence) for sequence in sequences])
            if self._agrees(model, sequences, wanted, packs=True) and not self._leaks(
                model, sequences
            ):
                return
            if not self._agrees(model, sequences, wanted, packs=False):
                raise JobFailure(
                    "invalid_model",
                    "This architecture's loss cannot be computed from its body and its head apart, "
                    "or its tokens see later ones. Choose a causal language model as model.repo.",
                )
        self.context.warn(
            "not_packed",
            "This model gives other losses for packed rows, as one with recurrent layers does, so "
            "its rows are padded. That takes more time and memory, and the result is right.",
        )

    @classmethod
    def predict(cls, model: Model, request: ModelRequest) -> Iterator[dict[str, Any]]:
        inputs, options = model.metadata.inputs, request.generation or GenerationOptions()
        assert isinstance(inputs, ChatInputs)
        template = Template(inputs)
        prompts = list(_prompts(request, inputs, template))
        # A seed gives the same text for a row whichever rows come with it.
        at_once = 1 if options.temperature else _PROMPTS_AT_ONCE
        for start in range(0, len(prompts), at_once):
            yield from _write(
                model.module, prompts[start : start + at_once], inputs, template, options
            )

    def _trial_sequences(self, model: LanguageModel) -> list[Sequence]:
        """Two short ones that share a beginning; and the longest, if it is longer than a window."""
        dataset, indices = self.data.train.dataset, self.data.train.indices.numpy()
        assert isinstance(dataset, TokenDataset)
        first, second = (next(dataset.rows.sequences(row)).ids for row in indices[[0, -1]])
        start = first[:_EXCERPT_TOKENS]
        trials = [
            np.append(start, ids)
            for ids in (first[-_EXCERPT_TOKENS:], second[::-1][:_EXCERPT_TOKENS])
        ]
        longest = indices[dataset.rows.full_lengths[indices].argmax()]
        ids = max((sequence.ids for sequence in dataset.rows.sequences(longest)), key=len)
        hub_model: Any = model.module
        config = hub_model.config.get_text_config()
        if any(len(ids) > (getattr(config, name, None) or len(ids)) for name in _WINDOWS):
            trials.append(ids)
        return [
            Sequence(ids, np.arange(len(ids)) >= max(1, len(ids) - 2 * _EXCERPT_TOKENS), 0)
            for ids in trials
        ]

    def _own_scores(self, model: LanguageModel, sequence: Sequence) -> Tensor:
        ids = torch.tensor(sequence.ids, dtype=torch.long, device=self.context.hardware.device)
        count = int(sequence.scored.sum())
        logits = self._in_precision(model.module)(ids[None, :-1]).logits[0, -count:]
        return -torch.nn.functional.cross_entropy(logits.float(), ids[-count:], reduction="none")

    def _agrees(
        self, model: LanguageModel, sequences: list[Sequence], wanted: Tensor, *, packs: bool
    ) -> bool:
        spec = self.context.spec
        try:
            model.scorer.use_packing(packs)
            scores = self._scores(model, sequences)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            print(f"With {'packing' if packs else 'padding'}, the model raised {error!r:.300}")
            return False
        is_exact = spec.precision == "fp32" and spec.model.quantize != "int8"
        difference = (scores - wanted).abs().mean().item()
        return bool(difference <= (_TOLERANCE_IN_FP32 if is_exact else _TOLERANCE_WITH_FEWER_BITS))

    def _leaks(self, model: LanguageModel, sequences: list[Sequence]) -> bool:
        """Rounding can hide a slight leak, but not when only the neighbour in the row changes."""
        earlier, later = sorted(sequences[:2], key=lambda sequence: sequence.ids.tobytes())
        kept = len(earlier.ids) - _EXCERPT_TOKENS + 1
        changed = earlier._replace(
            ids=np.append(earlier.ids[:kept], earlier.ids[: len(earlier.ids) - kept])
        )
        before, after = (
            self._scores(model, [later, neighbour])[: int(later.scored.sum())]
            for neighbour in (earlier, changed)
        )
        return bool((before - after).abs().max() > _TOLERANCE_OF_NEIGHBOURS)

    def _scores(self, model: LanguageModel, sequences: list[Sequence]) -> Tensor:
        arguments = map(self.context.hardware.upload, pack(sequences).arguments())
        scores: Tensor = self._in_precision(model.scorer)(*arguments).log_probabilities
        return scores

    def _in_precision(self, module: torch.nn.Module) -> torch.nn.Module:
        return in_precision(module, self.context.spec.precision, self.context.hardware.device)


def _prompts(request: ModelRequest, inputs: ChatInputs, template: Template) -> Iterator[list[int]]:
    assert request.rows is not None
    rows = (row for some in read_rows(request.rows, ["messages", inputs.column]) for row in some)
    for number, row in enumerate(rows, start=1):
        column = "messages" if row.get("messages") else inputs.column
        messages, tools = prompt_of(row, column, has_template=template.exists)
        # So that a file of test chats can be sent as it is.
        while messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        try:
            if not messages:
                raise Unwritable("it has no prompt")
            if inputs.whole_texts and isinstance(row[column], str):
                text = template.with_bos(row[column])
            else:
                text = template.prompt(Chat(messages, tools))
        except Unwritable as error:
            message = f"Row {number:,} cannot be given to the model: {error}. Change that row."
            raise JobFailure("invalid_input", message) from error
        ids: list[int] = template.backend.encode(text, add_special_tokens=False).ids
        if len(ids) >= inputs.context_length:
            raise JobFailure(
                "invalid_input",
                f"Row {number:,} has {len(ids):,} tokens, and the model takes "
                f"{inputs.context_length:,} with its answer. Shorten it.",
            )
        yield ids


def _write(
    model: Any,
    prompts: list[list[int]],
    inputs: ChatInputs,
    template: Template,
    options: GenerationOptions,
) -> Iterator[dict[str, Any]]:
    longest, pad_id = max(map(len, prompts)), inputs.stop_ids[0]
    if len(prompts) > 1 and longest + options.max_tokens > inputs.context_length:
        for prompt in prompts:  # Each has its own room to answer in.
            yield from _write(model, [prompt], inputs, template, options)
        return
    ids = torch.tensor([[pad_id] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])

    def answer(row: Tensor) -> tuple[str, bool]:
        """The new text, and whether it has ended."""
        new = row[longest:].tolist()
        end = next((place for place, each in enumerate(new) if each in inputs.stop_ids), len(new))
        # After the prompt's last token, so that a leading space is kept or dropped as it is there.
        before, whole = (
            template.backend.decode(
                row[longest - 1 : longest + count].tolist(), skip_special_tokens=False
            )
            for count in (0, end)
        )
        text = whole.removeprefix(before)
        cut = min((text.index(stop) for stop in options.stop if stop in text), default=None)
        return text[:cut], cut is not None or end < len(new)

    def has_ended(rows: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([answer(row)[1] for row in rows])

    sampling = {"temperature": options.temperature, "top_p": options.top_p, "top_k": 0}
    # In place of the repository's own, whose penalties and cut-offs nobody asked for.
    model.generation_config = hub.require("transformers").GenerationConfig(
        max_new_tokens=min(options.max_tokens, inputs.context_length - longest),
        eos_token_id=inputs.stop_ids,
        pad_token_id=pad_id,
        do_sample=bool(options.temperature),
        **sampling if options.temperature else {},
    )
    torch.seed() if options.seed is None else torch.manual_seed(options.seed)
    stopping = [has_ended] if options.stop else None
    for row in model.generate(input_ids=ids, attention_mask=mask, stopping_criteria=stopping):
        text, has_stopped = answer(row)
        yield {"prediction": text, "finish_reason": "stop" if has_stopped else "length"}
