"""Supervised fine-tuning: the cross-entropy of each scored token."""

import torch
from torch import Tensor

from trainport.reports import Findings
from trainport_worker.data.chats.dataset import TokenTargets
from trainport_worker.data.dataset import Dataset, Subset
from trainport_worker.models.huggingface.scoring import Scores
from trainport_worker.tasks.findings import worst_rows
from trainport_worker.tasks.language import LanguageTask

_SHARE_THAT_MUST_END = 0.1


class Generation(LanguageTask):
    names = ("generation",)
    _share_ended = 1.0

    def loss_sum(self, outputs: Scores, targets: TokenTargets) -> Tensor:
        return -outputs.log_probabilities.sum()

    def weight(self, dataset: Dataset, indices: Tensor) -> float:
        return int(dataset.targets[indices].sum())

    def summarize(self, outputs: Scores, targets: TokenTargets) -> Tensor:
        ends, everything = targets.labels == self.inputs.stop_ids[0], torch.ones_like(outputs.hits)
        columns = outputs.log_probabilities, outputs.hits, everything, outputs.hits & ends, ends
        return torch.stack([targets.sums(column.float())[:, 0] for column in columns], dim=1)

    def metrics(self, summaries: Tensor) -> dict[str, float]:
        log_probability, hits, tokens, ended, ends = summaries.double().sum(0)
        self._share_ended = (ended / ends).item()
        return {
            "val_perplexity": (-log_probability / tokens).exp().item(),
            "val_token_accuracy": (hits / tokens).item(),
        }

    def findings(self, validation: Subset, summaries: Tensor) -> Findings:
        """No baseline, as scoring the untuned model would hold up the first step."""
        losses = -summaries[:, 0] / summaries[:, 2]
        return Findings(worst=[row for _, row in worst_rows(validation, losses)])

    def conclude(self) -> None:
        if self._share_ended < _SHARE_THAT_MUST_END and not self.inputs.whole_texts:
            cause = "Its base was not trained on that token. " * bool(self.inputs.untrained_ids)
            self.context.warn(
                "may_not_stop",
                f"The model chose to end its turn at only {self._share_ended:.0%} of the "
                f"validation answers' ends, so it may write on until max_tokens. {cause}Train for "
                "longer or at a higher rate, or start from an instruction-tuned model.",
            )
