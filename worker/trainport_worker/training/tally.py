"""Collects each rank's share of the validation rows into one score."""

from typing import Any

import torch

from trainport_worker.data.source import Subset
from trainport_worker.runtime.group import RankGroup
from trainport_worker.tasks.objectives import Objective


class Tally:
    def __init__(self, objective: Objective, validation: Subset) -> None:
        self._objective = objective
        self._validation = validation
        # A row's entry is zero on all ranks but the one that saw it, so a sum gathers them.
        self._summaries, self._targets = torch.zeros(2, len(validation), device=objective.device)
        self._local_loss = torch.zeros(1, dtype=torch.float64, device=objective.device)

    def add(self, start: int, outputs: Any, targets: Any) -> None:
        self._local_loss.add_(self._objective.loss_sum(outputs, targets))
        if self._objective.has_metrics:
            self._summaries.narrow(0, start, len(targets)).copy_(self._objective.summarize(outputs))
            self._targets.narrow(0, start, len(targets)).copy_(targets.flatten())

    def scores(self, group: RankGroup) -> dict[str, float]:
        """Every rank must enter. It waits for the device."""
        global_loss = group.sum_(self._local_loss.cpu()).item()
        weight = self._objective.weight(self._validation.source, self._validation.rows)
        scores = {"val_loss": global_loss / weight}
        if self._objective.has_metrics:
            summaries, targets = group.sum_(torch.stack([self._summaries, self._targets]).cpu())
            scores |= self._objective.metrics(summaries, targets)
        return scores
