"""What the tasks of language models share: the trial of packing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainport.language import ChatInputs
from trainport_worker.data.chats.dataset import TokenDataset
from trainport_worker.data.chats.packing import pack
from trainport_worker.data.chats.tokens import Sequence
from trainport_worker.data.source import Data
from trainport_worker.models.huggingface.language import LanguageModel
from trainport_worker.models.model import Model
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure, is_out_of_memory
from trainport_worker.runtime.precision import in_precision
from trainport_worker.tasks.task import Task

_EXCERPT_TOKENS = 8
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
# Of the mean difference between log-probabilities. A row that sees another differs by far more.
_TOLERANCE_IN_FP32, _TOLERANCE_WITH_FEWER_BITS = 1e-4, 0.1
_TOLERANCE_OF_NEIGHBOURS = 0.05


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
