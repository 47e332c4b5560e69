"""Chooses the workers of a comparison, and settles all that its variants must share. Pure."""

import math
from collections.abc import Sequence
from dataclasses import replace

from trainport.defaults import place, strategy_on
from trainport.kinds import STRATEGIES
from trainport.spec import ResolvedSpec
from trainport_service.scheduling.model import Demand, KnownWorker
from trainport_service.scheduling.suitability import Pool, suitable
from trainport_service.tables.groups import ComparisonPlan


def teams(demands: Sequence[Demand], workers: Sequence[KnownWorker]) -> list[Pool] | str:
    """The workers of each variant, all led by the same one; or else what there is to wait for."""
    options = []
    for number, demand in enumerate(demands, 1):
        # Workers look for a folder only once a queued job needs it, so hope for the best.
        hopeful = [
            replace(worker, sees=dict.fromkeys(demand.folders, True) | dict(worker.sees))
            for worker in workers
        ]
        pools = suitable(demand, hopeful)
        if isinstance(pools, str):
            return f"Variant {number} cannot start. {pools}"
        options.append([sorted(pool, key=_preference) for pool in pools])
    for lead in sorted((worker for pool in options[0] for worker in pool), key=_preference):
        found = [_team(lead.id, *each) for each in zip(demands, options, strict=True)]
        if all(found):
            return found
    return "Each variant has a worker that suits it, but no one worker suits them all."


def settled(
    spec: ResolvedSpec, plan: ComparisonPlan, teams: list[Pool], cap: int
) -> list[ResolvedSpec]:
    """Each variant's spec. `cap` is the owner's quota."""
    kind = teams[0][0].accelerator
    parallels = []
    for variant, team in zip(plan.variants, teams, strict=True):
        every = max(len(team), min(cap, sum(worker.size for worker in team)))
        devices = every if variant.devices == "all" else variant.devices
        names = [worker.name for worker in team]
        chosen = {"strategy": strategy_on(variant, devices), "devices": devices, "workers": names}
        parallels.append(variant.model_copy(update=chosen | {"accelerator": kind}))
    # With fewer micro-batches than ranks, some ranks would have nothing to do.
    ranks = max(STRATEGIES[each.strategy].ranks(int(each.devices)) for each in parallels)
    size = plan.micro_batch_size or math.ceil(spec.batch_size / ranks)
    spec = spec.model_copy(update={"micro_batch_size": size})
    has_bf16 = all(worker.has_bf16 for team in teams for worker in team)
    spec = place(spec, devices=1, accelerator=kind, has_bf16=has_bf16)
    return [spec.model_copy(update={"parallel": parallel}) for parallel in parallels]


def _preference(worker: KnownWorker) -> tuple[int, int, str]:
    return -worker.size, sum(map(bool, worker.holders)), worker.name


def _team(lead_id: str, demand: Demand, pools: list[Pool]) -> Pool:
    for pool in pools:
        team = sorted(pool, key=lambda worker: worker.id != lead_id)[: demand.nodes]
        if team[0].id == lead_id and sum(worker.size for worker in team) >= demand.least_devices:
            return team
    return []
