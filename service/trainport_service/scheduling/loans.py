"""Lets jobs run ahead of one that gathers devices, on the terms that they give way to it.

A job borrows in two ways: it takes devices that are kept idle for the other, or it passes that job
in their owner's queue. Either way no job's length need be known.
"""

from collections import defaultdict
from collections.abc import Sequence

from trainport_service.scheduling.fitting import Devices, nearest
from trainport_service.scheduling.model import KnownWorker, RunningJob, Start, WaitingJob
from trainport_service.scheduling.room import awaits_estimate, suffices
from trainport_service.scheduling.suitability import Pool


class Loans:
    """For one pass."""

    def __init__(self, workers: Sequence[KnownWorker]) -> None:
        self._borrowed: defaultdict[str, dict[int, RunningJob]] = defaultdict(dict)
        """By worker and device."""
        for worker in workers:
            for index, job in enumerate(worker.holders):
                if job and job.lender:
                    self._borrowed[worker.id][index] = job
        self._lenders = {job.lender for each in self._borrowed.values() for job in each.values()}
        self._idle: dict[str, dict[str, set[int]]] = {}
        """By the job that they are kept for, and by worker."""
        self._gathering: dict[str, WaitingJob] = {}
        """The first such job of each owner."""

    def offer(self, job: WaitingJob, idle: dict[str, set[int]]) -> None:
        """An urgent job is not to wait for a checkpoint, and a timed one preempts nobody."""
        if not (job.urgency or job.demand.alone):
            self._idle[job.id] = idle
            self._gathering.setdefault(job.owner, job)

    def most_idle(self) -> int:
        return max(map(_count, self._idle.values()), default=0)

    def passed_by(self, job: WaitingJob) -> str | None:
        """The lender of a job that starts on free devices, if it has one."""
        first = self._gathering.get(job.owner)
        return first.id if first and job.may_borrow and _is_before(first, job) else None

    def lend(self, job: WaitingJob, pools: list[Pool], cap: int, room: int) -> Start | None:
        demand = job.demand
        for lender, idle in reversed(self._idle.items()):  # The last in turn may wait longest.
            if _count(idle) < demand.least_devices:
                continue
            there = [[worker for worker in pool if idle.get(worker.id)] for pool in pools]
            if not (there := [pool for pool in there if suffices(demand, pool)]):
                continue
            fit = nearest(demand, there, idle, cap, room)
            if fit.missing(idle) or fit.wanted > room:
                continue
            if not awaits_estimate(demand, fit.team, shares := fit.shares(idle)):
                for worker_id, indices in shares.items():
                    idle[worker_id].difference_update(indices)
                return Start(job.id, shares, lender)
        return None

    def within_reach(self, job: WaitingJob, free: Devices) -> tuple[Devices, set[str]]:
        """The free devices with those that the job may take back, and who has the latter.

        Beside its own borrowers, those are its owner's later ones. But it stops them only on
        workers where it has a device anyway, as elsewhere that would fill no gap.
        """
        is_first = job.owner not in self._gathering
        if not (is_first or job.id in self._lenders):
            return free, set()
        devices, borrowers = dict(free), set[str]()
        for worker_id, borrowed in self._borrowed.items():
            if free[worker_id] or any(other.lender == job.id for other in borrowed.values()):
                found = {
                    index: other.id
                    for index, other in borrowed.items()
                    if other.lender == job.id
                    or (is_first and other.owner == job.owner and _is_before(job, other))
                }
                devices[worker_id] = free[worker_id].union(found)
                borrowers.update(found.values())
        return devices, borrowers


def _is_before(job: WaitingJob, other: WaitingJob | RunningJob) -> bool:
    return (-job.priority, job.id) < (-other.priority, other.id)


def _count(devices: Devices) -> int:
    return sum(map(len, devices.values()))
