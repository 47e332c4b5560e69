"""Decides which jobs start where, and why the others wait. Pure: no clock and no database."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from trainport.spec import MAX_DEVICES
from trainport_service.scheduling import preemption
from trainport_service.scheduling.fitting import Devices, Fit, nearest
from trainport_service.scheduling.loans import Loans
from trainport_service.scheduling.model import Demand, KnownWorker, Plan, Shares, Start, WaitingJob
from trainport_service.scheduling.room import awaits_estimate, best_first, not_shrunk_too_far
from trainport_service.scheduling.suitability import Pool, suitable

BEHIND = "Waiting behind other jobs."
ESTIMATING = "Waiting for a worker to estimate its memory."


def plan(
    jobs: Iterable[WaitingJob],
    workers: Sequence[KnownWorker],
    quotas: Mapping[str, int] | None = None,
) -> Plan:
    """Give each job its turn. Then lend the devices that are kept idle to those that are left."""
    floor = _Floor(workers, quotas or {})
    for job in _in_turn(jobs, floor.held):
        floor.place(job)
    for job in _in_turn(floor.borrowers(), floor.held):
        floor.lend_to(job)
    return floor.result


def _in_turn(jobs: Iterable[WaitingJob], held: Mapping[str, int]) -> Iterator[WaitingJob]:
    """By urgency; then those that have begun to gather devices, by age; then the next job of the
    owner who now holds the fewest devices. An owner's own go by priority and age."""
    lines: defaultdict[tuple[str, str], list[WaitingJob]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: (-job.urgency, -job.priority, job.id), reverse=True):
        lines[job.owner, job.id if job.reserving else ""].append(job)

    def turn_of(line: tuple[str, str]) -> tuple[int, int, str, tuple[str, str]]:
        head = lines[line][-1]
        return -head.urgency, -1 if head.reserving else held[head.owner], head.id, line

    turns = sorted(map(turn_of, lines))
    while turns:
        turn = heapq.heappop(turns)
        line = turn[-1]
        # A start from another of the owner's lines may have put this one back.
        if turn == turn_of(line):
            yield lines[line].pop()
        if lines[line]:
            heapq.heappush(turns, turn_of(line))


class _Floor:
    """The workers' devices, as one pass hands them out."""

    def __init__(self, workers: Sequence[KnownWorker], quotas: Mapping[str, int]) -> None:
        self.result = Plan()
        self._workers = workers
        self._quotas = quotas
        holders = [job for worker in workers for job in worker.holders if job]
        self.held = Counter(job.owner for job in holders)
        self._widths = Counter(job.id for job in holders)
        self._staying = {job.id: job for job in holders if not job.stopping}
        self._free = {
            worker.id: {index for index, job in worker.working.items() if not job}
            for worker in workers
        }
        self._usable = {
            worker.id: {i for i, job in worker.working.items() if not job or job.stopping}
            for worker in workers
        }
        """The free devices, and those that soon will be."""
        self._pools: dict[Demand, list[Pool] | str] = {}
        self._promised: Counter[str] = Counter()
        self._promises: dict[str, int] = {}
        """What reservations have added to that, by job."""
        self._at_quota: dict[str, str] = {}
        self._contests: set[tuple[str, frozenset[str]]] = set()
        self._kept_on: set[str] = set()
        self._blocked: dict[tuple[str, Demand], str] = {}
        self._loans = Loans(workers)
        self._left: list[WaitingJob] = []
        self._cannot_borrow: set[tuple[str, Demand]] = set()

    def place(self, job: WaitingJob) -> None:
        if reason := self._blocked.get((job.owner, job.demand)) or self._try(job):
            self.result.reasons[job.id] = reason
            self._left.append(job)

    def borrowers(self) -> list[WaitingJob]:
        most = self._loans.most_idle()
        return [job for job in self._left if job.may_borrow and job.demand.least_devices <= most]

    def lend_to(self, job: WaitingJob) -> None:
        lane = job.owner, job.demand
        if lane in self._cannot_borrow or not self._borrow(job):
            self._cannot_borrow.add(lane)  # Its owner's later jobs do not pass it.

    def _borrow(self, job: WaitingJob) -> bool:
        pools = self._pools[job.demand]
        is_promised = job.id in self.result.reserving or self.result.reasons[job.id] == ESTIMATING
        if is_promised or isinstance(pools, str) or job.owner in self._at_quota:
            return False
        cap, room = self._allowance(job.owner)
        own_promise = self._promises.get(job.id, 0)
        start = self._loans.lend(job, pools, cap, min(cap, room + own_promise))
        if start:
            self._promised[job.owner] -= own_promise
            self.held[job.owner] += sum(map(len, start.shares.values()))
            del self.result.reasons[job.id]
            self.result.starts.append(start)
        return start is not None

    def _allowance(self, owner: str) -> tuple[int, int]:
        """The owner's quota, and what is left of it."""
        if (cap := self._quotas.get(owner)) is None:
            return MAX_DEVICES, MAX_DEVICES
        return cap, cap - self.held[owner] - self._promised[owner]

    def _try(self, job: WaitingJob) -> str | None:
        owner, demand = job.owner, job.demand
        if demand not in self._pools:
            self._pools[demand] = suitable(demand, self._workers)
        pools = self._pools[demand]
        if isinstance(pools, str):
            return self._block(job, pools)
        demand = not_shrunk_too_far(demand, pools)
        cap, room = self._allowance(owner)
        if demand.least_devices > cap:
            return self._block(
                job,
                f"It needs {demand.least_devices} devices, and its owner's quota is {cap}. "
                "Ask for fewer, or for a key with a higher --max-devices.",
            )
        best = (nearest(demand, some, self._free, cap, room) for some in best_first(demand, pools))
        fit = next((each for each in best if not each.missing(self._free)), None)
        fit = fit or nearest(demand, pools, self._free, cap, room)
        if owner in self._at_quota or fit.wanted > room:
            # The owner's later jobs wait too, or narrow ones would keep the quota used for ever.
            reason = (
                f"Waiting for its owner's quota of {_devices(cap)}: {self.held[owner]} in use, "
                "and the owner's jobs take the rest in order."
            )
            return self._block(job, self._at_quota.setdefault(owner, reason))
        if demand.alone:
            return self._try_alone(job, pools, fit)
        if not fit.missing(self._free):
            self.held[owner] += fit.wanted
            return self._start(job, fit, self._take(fit, self._free))
        own, borrowers = self._loans.within_reach(job, self._free)
        if borrowers:
            fit = nearest(demand, pools, own, cap, room)
        where = pools if job.urgency else [] if fit.missing(own) else [fit.team]
        if where and (cleared := self._make_way(job, where, cap, room, borrowers)):
            self._take(cleared, self._usable)
            self._promised[owner] += cleared.wanted
            self.result.reserving.add(job.id)
            return f"Waiting for other jobs to checkpoint and stop on {_names(cleared)}."
        self._block(job, BEHIND)
        return self._reserve(job, pools, fit, own)

    def _try_alone(self, job: WaitingJob, pools: list[Pool], fit: Fit) -> str | None:
        """It gathers whole workers, and preempts nobody: a measurement can wait."""
        ids = {worker.id for worker in fit.team}
        team = [worker for worker in self._workers if worker.id in ids]  # With their small cards.
        every = sum(len(worker.working) for worker in team)
        whole = Fit(replace(job.demand, devices="all", device_ids=None), team, every)
        if whole.missing(self._free) or any(worker.is_storing for worker in team):
            self._block(job, BEHIND)
            return self._reserve(job, pools, whole, self._free)
        shares = fit.shares(self._free)
        self._take(whole, self._free)
        self.held[job.owner] += whole.wanted
        return self._start(job, fit, shares)

    def _start(self, job: WaitingJob, fit: Fit, shares: Shares) -> str | None:
        """While its estimate is made, it keeps the devices, and so loses no turn by that."""
        if awaits_estimate(job.demand, fit.team, shares):
            return ESTIMATING
        self.result.starts.append(Start(job.id, shares, self._loans.passed_by(job)))
        return None

    def _block(self, job: WaitingJob, reason: str) -> str:
        """Gives the same answer to the owner's later jobs that ask for the same."""
        self._blocked[job.owner, job.demand] = reason
        return reason

    def _take(self, fit: Fit, devices: Devices) -> Shares:
        shares = fit.shares(devices)
        for worker_id, indices in shares.items():
            self._free[worker_id].difference_update(indices)
            self._usable[worker_id].difference_update(indices)
        return shares

    def _reserve(self, job: WaitingJob, pools: list[Pool], fit: Fit, own: Devices) -> str:
        """Of an owner's jobs that compete for the same workers, the first keeps the idle devices
        where it is nearest to fitting. So it never starves, and narrow jobs fill the rest.

        `own` are the free devices, and the borrowed ones that it could take back."""
        contest = job.owner, frozenset(worker.id for pool in pools for worker in pool)
        if contest in self._contests:
            return BEHIND
        self._contests.add(contest)
        self._promised[job.owner] += fit.wanted
        self._promises[job.id] = fit.wanted
        shares = fit.shares(own)
        kept = sum(map(len, shares.values()))
        if kept and fit.missing(own):
            self._loans.offer(job, {key: self._free[key] & set(shares[key]) for key in shares})
        self._take(fit, own)
        if kept:
            self.result.reserving.add(job.id)
            self._kept_on.update(worker.id for worker in fit.team)
        elif any(worker.id in self._kept_on for worker in fit.team):
            return BEHIND
        names, size = _names(fit), sum(len(worker.working) for worker in fit.team)
        if job.demand.alone:
            return f"Waiting for {names} to be idle, so that it is timed alone."
        if ids := job.demand.device_ids:
            return f"Waiting for device_ids {', '.join(map(str, ids))} of {names} to be free."
        wanted = _devices(fit.wanted, "free ")
        if len(fit.team) > 1:
            return f"Waiting for {wanted} on {len(fit.team)} workers: it has {kept} on {names}."
        return f"Waiting for {wanted}: {names} has {kept} of {size} free."

    def _make_way(
        self, job: WaitingJob, pools: list[Pool], cap: int, room: int, borrowers: Container[str]
    ) -> Fit | None:
        """Where the job can start once others have stopped. Those already stopping count first."""
        demand = not_shrunk_too_far(job.demand, pools)
        fit = nearest(demand, pools, self._usable, cap, room)
        if not fit.missing(self._usable):
            return fit if fit.wanted <= room else None
        candidates = [
            other
            for other in self._staying.values()
            if other.urgency < job.urgency or other.id in borrowers
        ]
        prices = preemption.costs(candidates, self._widths, self.held)
        victims = preemption.cheapest_victims(demand, pools, self._usable, prices, cap)
        if not victims:
            return None
        usable = {
            worker.id: self._usable[worker.id].union(
                index for index, held in worker.working.items() if held and held.id in victims
            )
            for worker in self._workers
        }
        fit = nearest(demand, pools, usable, cap, room)
        if fit.missing(usable) or fit.wanted > room:
            return None
        self._usable = usable
        for victim in victims:
            del self._staying[victim]
            self.result.preempt[victim] = job.id
        return fit


def _names(fit: Fit) -> str:
    return ", ".join(sorted(worker.name for worker in fit.team))


def _devices(count: int, kind: str = "") -> str:
    return f"{count} {kind}device{'s' * (count > 1)}"
