"""Scores rows without training on them: each of them once, on whichever rank."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trainport_worker.data.dataset import Subset
from trainport_worker.runtime.seeds import derive_seed, seed_python
from trainport_worker.strategies.strategy import Strategy
from trainport_worker.tasks.task import Task


class Evaluation(NamedTuple):
    loss: float
    summaries: Tensor


@torch.no_grad()
def evaluate(
    subset: Subset, task: Task, strategy: Strategy, rows_at_once: int, between: Callable[[], None]
) -> Evaluation:
    """The same on every rank. All must enter, and all call `between`."""
    dataset, group, spec = subset.dataset, strategy.group, strategy.request.spec
    group.copy_from_leader_(strategy.model.module.buffers())
    strategy.module.eval()
    chunks = subset.indices.split(rows_at_once)
    dealt = list(chunks[group.rank :: group.size])
    is_short = strategy.needs_every_pass and len(dealt) * group.size < len(chunks)
    stand_ins = [chunks[0]] * is_short
    dataset.prefetch(iter(dealt + stand_ins), training=False)
    weight = task.weight(dataset, subset.indices)
    local_sums = torch.zeros(2, dtype=torch.float64, device=strategy.device)
    local_summaries: list[Tensor] = []
    for first in range(0, len(chunks), group.size):
        if first + group.rank < len(chunks):
            # For a model that draws in evaluation too, as a VAE does.
            seed = derive_seed(spec.seed, "evaluation", first + group.rank)
            strategy.hardware.seed(seed)
            inputs, targets = task.load(dataset, chunks[first + group.rank], training=False)
            if strategy.model.runs_users_code:
                seed_python(seed)
            outputs = strategy.module(*inputs)
            local_sums[0] += task.loss_sum(outputs, targets)
            if weight is None:
                local_sums[1] += task.loaded_weight(targets)
            local_summaries.append(task.summarize(outputs, targets))
        elif stand_ins:  # The others need this rank's shards.
            strategy.module(*task.load(dataset, stand_ins[0], training=False).inputs)
        between()

    # From here on it waits for the device. Only the leader is sure to have seen a summary.
    width = torch.tensor([local_summaries[0].shape[1] if group.is_leader else 0])
    global_loss, counted, columns = group.sum_(torch.cat([local_sums.cpu(), width])).tolist()
    # A row is zero on all ranks but the one that saw it, so a sum gathers them.
    summaries = torch.zeros(len(subset), int(columns))
    places = summaries.split(rows_at_once)[group.rank :: group.size]
    for place, summary in zip(places, local_summaries, strict=True):
        place.copy_(summary)
    if columns:
        group.sum_(summaries)
    return Evaluation(global_loss / (weight or counted or 1), summaries)
