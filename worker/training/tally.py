"""Collects each rank's share of the validation rows into one score."""

import torch
from torch import Tensor

from worker.tasks.objectives import Objective
from worker.tasks.task import Subset
from worker.training.group import RankGroup


class Tally:
    def __init__(self, objective: Objective, validation: Subset) -> None:
        self._objective = objective
        self._validation = validation
        # A row's entry is zero on all ranks but the one that saw it, so a sum gathers them.
        self._summaries = torch.zeros(len(validation.rows), device=objective.device)
        self._local_loss = torch.zeros(1, dtype=torch.float64, device=objective.device)

    def add(self, start: int, outputs: Tensor, targets: Tensor) -> None:
        self._local_loss.add_(self._objective.loss_sum(outputs, targets))
        self._summaries.narrow(0, start, len(targets)).copy_(self._objective.summarize(outputs))

    def scores(self, group: RankGroup) -> dict[str, float]:
        """Every rank must enter. It waits for the device."""
        summaries = group.sum_(self._summaries.cpu())
        global_loss = group.sum_(self._local_loss.cpu()).item()
        targets, rows = self._validation.source.targets, self._validation.rows
        val_loss = global_loss / self._objective.weight(targets, rows)
        return {"val_loss": val_loss} | self._objective.metrics(summaries, targets[rows])
