"""Direct preference optimisation (Rafailov et al., 2023).

The reference is the model as the job starts. It scores every pair once, before the first step, and
those sums go into each checkpoint, so no second model is kept.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainport.reports import Baseline, Findings
from trainport_worker.data.chats.dataset import TokenTargets
from trainport_worker.data.dataset import Batch, Dataset, Subset
from trainport_worker.data.source import Data
from trainport_worker.models.huggingface.scoring import Scores
from trainport_worker.models.model import Model
from trainport_worker.runtime.context import Context
from trainport_worker.tasks.findings import worst_rows
from trainport_worker.tasks.language import LanguageTask


class Pairs(NamedTuple):
    tokens: TokenTargets
    reference: Tensor
    """The log-probabilities of the chosen and the rejected answers, in the shape (rows, 2)."""


class Preference(LanguageTask):
    names = ("preference",)

    def __init__(self, data: Data, context: Context) -> None:
        super().__init__(data, context)
        assert context.spec.loss.beta is not None
        self._beta = context.spec.loss.beta
        self._subsets = {"train": data.train, "validation": data.validation}
        self._reference: dict[Dataset, Tensor] = {}

    def inspect(self, model: Model) -> None:
        super().inspect(model)
        # The reference has no dropout, and the noise would be taken for a preference.
        for name, layer in model.module.named_modules():
            if isinstance(layer, nn.Dropout) and "lora_dropout" not in name:
                layer.p = 0

    def prepare(self, summarize: Callable[[Subset], Tensor]) -> None:
        # Against a reference of zero, the summaries are the log-probabilities themselves.
        if not self._reference:
            self.load_state({name: summarize(rows) for name, rows in self._subsets.items() if rows})

    def state(self) -> dict[str, Tensor]:
        subsets = self._subsets.items() if self._reference else ()
        return {name: self._reference[rows.dataset][rows.indices] for name, rows in subsets if rows}

    def load_state(self, state: dict[str, Tensor]) -> None:
        for name, sums in state.items():
            dataset, indices = self._subsets[name].dataset, self._subsets[name].indices
            self._reference.setdefault(dataset, torch.zeros(len(dataset.targets), 2))[indices] = (
                sums
            )

    def load(self, dataset: Dataset, indices: Tensor, *, training: bool) -> Batch:
        inputs, tokens = dataset.load(indices, training=training)
        sums = (
            self._reference[dataset][indices] if self._reference else torch.zeros(len(indices), 2)
        )
        return Batch(inputs, Pairs(tokens, self.context.hardware.upload(sums)))

    def loss_sum(self, outputs: Scores, targets: Pairs) -> Tensor:
        return -F.logsigmoid(self._margins(self.summarize(outputs, targets))).sum()

    def summarize(self, outputs: Scores, targets: Pairs) -> Tensor:
        return targets.tokens.sums(outputs.log_probabilities) - targets.reference

    def metrics(self, summaries: Tensor) -> dict[str, float]:
        margins = self._margins(summaries.double())
        return {
            "val_reward_accuracy": (margins > 0).double().mean().item(),
            "val_reward_margin": margins.mean().item(),
        }

    def findings(self, validation: Subset, summaries: Tensor) -> Findings:
        chance = {"val_reward_accuracy": 0.5, "val_reward_margin": 0.0}
        losses = -F.logsigmoid(self._margins(summaries))
        return Findings(
            baseline=Baseline(
                description="no preference, with ties left to chance", metrics=chance
            ),
            worst=[row for _, row in worst_rows(validation, losses)],
        )

    def _margins(self, log_ratios: Tensor) -> Tensor:
        return self._beta * (log_ratios[:, 0] - log_ratios[:, 1])
