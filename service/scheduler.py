"""Decides which jobs start where, and why the others wait. Pure: no clock and no database."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trainport.refusal import suggest
from trainport.spec import Accelerator

BEHIND = "Waiting behind other jobs."


@dataclass(frozen=True)
class Demand:
    """The part of a job that decides where it can run."""

    devices: int | Literal["all"] = 1
    device_ids: tuple[int, ...] | None = None
    accelerator: Accelerator | Literal["auto"] = "auto"
    workers: tuple[str, ...] | None = None
    folders: tuple[str, ...] = ()
    """What it reads in place, below the data root."""


@dataclass(frozen=True)
class WaitingJob:
    id: str
    """An older job has a smaller id."""
    owner: str
    priority: int
    demand: Demand


@dataclass(frozen=True)
class OnlineWorker:
    id: str
    name: str
    accelerator: Accelerator
    holders: Sequence[str | None]
    """For each device, the owner of the job that holds it."""
    draining: bool = False
    sees: Mapping[str, bool] = field(default_factory=dict)
    """Whether it has each folder that it was asked about."""


@dataclass(frozen=True)
class Start:
    job_id: str
    worker_id: str
    devices: list[int]


@dataclass(frozen=True)
class Plan:
    starts: list[Start] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    """What each of the other jobs waits for."""


def plan(jobs: Iterable[WaitingJob], workers: Sequence[OnlineWorker]) -> Plan:
    """Take the jobs by priority, then by the owner who holds the fewest devices, then by age."""
    held = Counter(owner for worker in workers for owner in worker.holders if owner)
    lines: defaultdict[str, list[WaitingJob]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: (-job.priority, job.id), reverse=True):
        lines[job.owner].append(job)

    def turn_of(owner: str) -> tuple[int, int, str, str]:
        head = lines[owner][-1]
        return -head.priority, held[owner], head.id, owner

    result, floor = Plan(), _Floor([worker for worker in workers if not worker.draining])
    turns = sorted(map(turn_of, lines))
    while turns:
        owner = heapq.heappop(turns)[-1]
        job = lines[owner].pop()
        outcome = floor.place(job)
        if isinstance(outcome, Start):
            result.starts.append(outcome)
            held[owner] += len(outcome.devices)
        else:
            result.reasons[job.id] = outcome
        if lines[owner]:
            heapq.heappush(turns, turn_of(owner))
    return result


class _Floor:
    """The workers' free devices, as one pass hands them out."""

    def __init__(self, workers: list[OnlineWorker]) -> None:
        self._workers = workers
        self._free = {
            worker.id: {index for index, owner in enumerate(worker.holders) if owner is None}
            for worker in workers
        }
        self._reserved: set[str] = set()
        self._contested: set[frozenset[str]] = set()
        self._blocked: dict[Demand, str] = {}

    def place(self, job: WaitingJob) -> Start | str:
        demand = job.demand
        if demand in self._blocked:
            return self._blocked[demand]
        suitable = _suitable(demand, self._workers)
        if isinstance(suitable, str):
            self._blocked[demand] = suitable
            return suitable
        unreserved = [worker for worker in suitable if worker.id not in self._reserved]
        worker = min(unreserved, key=lambda worker: self._misfit(demand, worker), default=None)
        if worker and not self._missing(demand, worker):
            free = self._free[worker.id]
            devices = list(demand.device_ids or sorted(free)[: _wanted(demand, worker)])
            free.difference_update(devices)
            return Start(job.id, worker.id, devices)

        # Of the jobs that compete for the same workers, the first keeps one to itself. So a wide
        # job never starves, and narrow ones still fill the other workers.
        self._blocked[demand] = BEHIND
        contest = frozenset(worker.id for worker in suitable)
        if worker is None or contest in self._contested:
            return BEHIND
        self._contested.add(contest)
        self._reserved.add(worker.id)
        if demand.device_ids:
            ids = ", ".join(map(str, demand.device_ids))
            return f"Waiting for device_ids {ids} of {worker.name} to be free."
        wanted = _wanted(demand, worker)
        return (
            f"Waiting for {wanted} free device{'s' * (wanted > 1)}: {worker.name} has "
            f"{len(self._free[worker.id])} of {len(worker.holders)} free."
        )

    def _missing(self, demand: Demand, worker: OnlineWorker) -> int:
        free = self._free[worker.id]
        if demand.device_ids:
            return len(set(demand.device_ids) - free)
        return max(0, _wanted(demand, worker) - len(free))

    def _misfit(self, demand: Demand, worker: OnlineWorker) -> tuple[int, int, int, str]:
        """Least for the soonest start, then the largest `all`, then the least left over."""
        free = len(self._free[worker.id])
        return self._missing(demand, worker), -_wanted(demand, worker), free, worker.name


def _wanted(demand: Demand, worker: OnlineWorker) -> int:
    return len(worker.holders) if demand.devices == "all" else demand.devices


def _suitable(demand: Demand, workers: list[OnlineWorker]) -> list[OnlineWorker] | str:
    """The workers that could run the job if they were idle, or why there is none."""
    if not workers:
        return "No worker is online. Start one with `trainport worker`."
    among = ""
    if demand.workers:
        names = [worker.name for worker in workers]
        workers = [worker for worker in workers if worker.name in demand.workers]
        if not workers:
            wanted = " or ".join(map(repr, demand.workers[:5]))
            return f"No worker named {wanted} is online. {suggest(demand.workers[0], names)}"
        among = " among parallel.workers"
    for folder in demand.folders:
        # One that has yet to answer still counts, or a quicker CPU would take a GPU's job.
        workers = [worker for worker in workers if worker.sees.get(folder, True)]
        if not workers:
            return (
                f"No online worker{among} has the folder {folder!r}, which is read in place. "
                "Start one with a --data-root that holds it."
            )
        among = " that has the data"

    kinds = {worker.accelerator for worker in workers}
    kind = demand.accelerator
    if kind == "auto":
        kind = "cuda" if "cuda" in kinds else "cpu"
    unit = "GPUs" if kind == "cuda" else "CPU slots"
    if kind not in kinds:
        return (
            f"No online worker{among} has {unit}. Start one that has, or submit the job with "
            "parallel.accelerator `auto`."
        )
    workers = [worker for worker in workers if worker.accelerator == kind]

    needed = 1 if demand.devices == "all" else demand.devices
    if demand.device_ids:
        needed = max(demand.device_ids) + 1
    largest = max(len(worker.holders) for worker in workers)
    if largest < needed:
        setting = "device_ids" if demand.device_ids else "devices"
        return (
            f"No online worker{among} is large enough: parallel.{setting} needs {needed} {unit}, "
            f"and the largest has {largest}. Start a larger one, or ask for fewer."
        )
    return [
        worker
        for worker in workers
        if len(worker.holders) >= needed and all(map(worker.sees.get, demand.folders))
    ] or "Waiting for the workers to look for the data under their --data-root."
