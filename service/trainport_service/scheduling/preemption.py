"""Picks the running jobs that make way for an urgent one."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import add

from trainport_service.scheduling.fitting import Devices, Fit, smallest
from trainport_service.scheduling.model import Demand, KnownWorker, RunningJob
from trainport_service.scheduling.room import among
from trainport_service.scheduling.suitability import Pool

Cost = tuple[int, ...]
Choice = tuple[Cost, tuple[str, ...]]
"""What some victims cost together, and their ids."""

_NOBODY: Choice = ((0, 0, 0, 0, 0, 0), ())


def costs(
    candidates: Iterable[RunningJob], widths: Mapping[str, int], held: Mapping[str, int]
) -> dict[str, Cost]:
    """They add up, and are compared from the left. An urgent victim would preempt in its turn."""
    newest_first = sorted(candidates, key=lambda job: job.id, reverse=True)
    return {
        job.id: (job.urgency, 1, widths[job.id], -held[job.owner], job.priority, age)
        for age, job in enumerate(newest_first)
    }


def cheapest_victims(
    demand: Demand, pools: list[Pool], usable: Devices, prices: Mapping[str, Cost], cap: int
) -> tuple[str, ...] | None:
    """None unless stopping some of the jobs in `prices` lets the job start.

    Exact for a job on one worker. For one on several, it is the better of two likely teams.
    """
    search = _Search(among(pools, usable), prices)
    choices = [
        choice
        for pool in pools
        for fit in search.fits(smallest(demand, pool), pool, cap)
        if (choice := search.clear(fit))
    ]
    return min(choices)[1] if choices else None


class _Search:
    def __init__(self, usable: Devices, prices: Mapping[str, Cost]) -> None:
        self._usable = usable
        self._prices = prices

    def fits(self, demand: Demand, pool: Pool, cap: int) -> list[Fit]:
        if demand.nodes == 1:
            return [Fit.on(demand, [worker], cap) for worker in pool]

        def cost_of_share(worker: KnownWorker) -> tuple[bool, Cost]:
            share = cap if demand.devices == "all" else math.ceil(demand.devices / demand.nodes)
            choice = self.clear(Fit(demand, [worker], min(share, worker.size)))
            return choice is None, (choice or _NOBODY)[0]

        def within_reach(worker: KnownWorker) -> int:
            return len(self._usable[worker.id]) + self._gains([worker]).total()

        orders = sorted(pool, key=cost_of_share), sorted(pool, key=within_reach, reverse=True)
        return [Fit.on(demand, order[: demand.nodes], cap) for order in orders]

    def clear(self, fit: Fit) -> Choice | None:
        gains = self._gains(fit.team, fit.demand.device_ids)
        if not self._suffice(fit, list(gains)):
            return None
        victims = list(gains)
        if not fit.demand.device_ids:
            lacking = fit.wanted - sum(len(self._usable[worker.id]) for worker in fit.team)
            victims = list(self._cover(lacking, gains))
            for worker in fit.team:
                there = self._gains([worker])
                if not self._usable[worker.id] and there.keys().isdisjoint(victims):
                    victims.append(min(there, key=self._prices.__getitem__))
        for victim in sorted(victims, key=self._prices.__getitem__, reverse=True):
            if self._suffice(fit, fewer := [other for other in victims if other != victim]):
                victims = fewer
        choice = _NOBODY
        for victim in victims:
            choice = self._with(choice, victim)
        return choice

    def _gains(self, team: Pool, only: Sequence[int] | None = None) -> Counter[str]:
        """How many of these workers' devices each possible victim holds."""
        return Counter(
            job.id
            for worker in team
            for index, job in worker.working.items()
            if job and job.id in self._prices and (only is None or index in only)
        )

    def _suffice(self, fit: Fit, victims: list[str]) -> bool:
        freed = {
            worker.id: self._usable[worker.id].union(
                index for index, job in worker.working.items() if job and job.id in victims
            )
            for worker in fit.team
        }
        return not fit.missing(freed)

    def _cover(self, lacking: int, gains: Counter[str]) -> tuple[str, ...]:
        """The cheapest victims that together hold this many: a small knapsack."""
        best = {0: _NOBODY}
        for victim, gain in gains.items():
            for freed, choice in list(best.items()):
                if freed < lacking:
                    more, extended = min(lacking, freed + gain), self._with(choice, victim)
                    best[more] = min(extended, best.get(more, extended))
        return best[max(lacking, 0)][1]

    def _with(self, choice: Choice, victim: str) -> Choice:
        return tuple(map(add, choice[0], self._prices[victim])), (*choice[1], victim)
