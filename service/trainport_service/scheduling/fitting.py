"""Picks the workers on which a job is nearest to starting, and its devices on them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

from trainport_service.scheduling.model import Demand, KnownWorker, Shares
from trainport_service.scheduling.room import among
from trainport_service.scheduling.suitability import Pool

Devices = Mapping[str, set[int]]
"""Those that a job may take, by the id of their worker."""


@dataclass(frozen=True)
class Fit:
    """A job on these workers, each of which must give at least one device."""

    demand: Demand
    team: list[KnownWorker]
    wanted: int

    @classmethod
    def on(cls, demand: Demand, team: list[KnownWorker], cap: int) -> "Fit":
        """`cap` is the most that `all` may come to."""
        every = min(cap, sum(worker.size for worker in team))
        return cls(demand, team, every if demand.devices == "all" else demand.devices)

    def missing(self, free: Devices) -> int:
        free = among([self.team], free)
        if ids := self.demand.device_ids:
            return len(set(ids) - free[self.team[0].id])
        counts = [len(free[worker.id]) for worker in self.team]
        return max(self.wanted - sum(counts), counts.count(0))

    def shares(self, free: Devices) -> Shares:
        """As many of its devices as are there, dealt evenly."""
        free = among([self.team], free)
        if ids := self.demand.device_ids:
            (worker,) = self.team
            return {worker.id: [index for index in ids if index in free[worker.id]]}
        count = self.wanted - sum(not free[worker.id] for worker in self.team)
        shares: Shares = {worker.id: [] for worker in sorted(self.team, key=lambda w: w.name)}
        in_turn = [(turn, key, i) for key in shares for turn, i in enumerate(sorted(free[key]))]
        for _, worker_id, index in sorted(in_turn, key=lambda entry: entry[0])[:count]:
            shares[worker_id].append(index)
        return shares


def nearest(demand: Demand, pools: list[Pool], free: Devices, cap: int, room: int) -> Fit:
    """The soonest start, then the most devices, then the fewest left over.

    `room` is what is left of the owner's quota. A job that may shrink keeps within it.
    """

    def misfit(fit: Fit) -> tuple[int, int, int]:
        return fit.missing(free), -fit.wanted, sum(len(free[worker.id]) for worker in fit.team)

    free = among(pools, free)
    fits = []
    for pool in pools:
        fixed = _shrunk(demand, pool, free, room) if demand.min_devices else demand
        fits.append(Fit.on(fixed, _team(fixed, pool, free, cap), cap))
    return min(fits, key=misfit)


def smallest(demand: Demand, pool: Pool) -> Demand:
    """What a job waits for. For one that may shrink, that is the least that it can do with."""
    if not demand.min_devices:
        return demand
    totals = accumulate(sorted((worker.size for worker in pool), reverse=True))
    nodes = 1 + sum(total < demand.min_devices for total in totals)
    return replace(demand, devices=demand.min_devices, nodes=nodes, min_devices=None)


def _shrunk(demand: Demand, pool: Pool, free: Devices, room: int) -> Demand:
    """As much of the job as could start now."""
    counts = sorted(filter(None, (len(free[worker.id]) for worker in pool)))[-demand.nodes :]
    devices = min(sum(counts), room, room if demand.devices == "all" else demand.devices)
    if devices < demand.least_devices:
        return smallest(demand, pool)
    return replace(demand, devices=devices, nodes=min(len(counts), devices), min_devices=None)


def _team(demand: Demand, pool: Pool, free: Devices, cap: int) -> list[KnownWorker]:
    nodes = demand.nodes
    if demand.devices == "all" or demand.device_ids:

        def misfit(worker: KnownWorker) -> tuple[int, int, int, str]:
            alone = Fit.on(demand, [worker], cap)
            return alone.missing(free), -alone.wanted, len(free[worker.id]), worker.name

        return sorted(pool, key=misfit)[:nodes]

    fullest_first = sorted(pool, key=lambda worker: (len(free[worker.id]), worker.name))
    counts = [len(free[worker.id]) for worker in fullest_first]
    for first in range(len(pool) - nodes + 1):
        if counts[first] and sum(counts[first : first + nodes]) >= demand.devices:
            return fullest_first[first : first + nodes]

    # It has to wait. Take the emptiest workers, and swap small ones for large until they suffice.
    emptiest_first = sorted(pool, key=lambda worker: (-len(free[worker.id]), worker.name))
    team, others = emptiest_first[:nodes], emptiest_first[nodes:]
    while sum(worker.size for worker in team) < demand.devices:
        team.remove(min(team, key=lambda worker: worker.size))
        team.append(max(others, key=lambda worker: worker.size))
        others.remove(team[-1])
    return team
