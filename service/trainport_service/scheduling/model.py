"""What the scheduler is shown, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from trainport.spec import Accelerator


@dataclass(frozen=True)
class MemoryNeed:
    """In bytes on each device. The first three are what it is sure to need at its most frugal."""

    on: Accelerator
    """What it was estimated for. It says nothing of the other kind."""
    alone: int
    fixed: int
    shared: int
    as_asked: int
    """What it is likely to need if nothing about it is changed."""

    def at_least(self, devices: int) -> int:
        return self.alone if devices == 1 else self.fixed + self.shared // devices


@dataclass(frozen=True)
class Demand:
    """The part of a job that decides where it can run."""

    devices: int | Literal["all"] = 1
    device_ids: tuple[int, ...] | None = None
    accelerator: Accelerator | Literal["auto"] = "auto"
    workers: tuple[str, ...] | None = None
    folders: tuple[str, ...] = ()
    """What it reads in place, below the data root."""
    nodes: int = 1
    min_devices: int | None = None
    """Set only while the job may shrink, to this many devices on as few workers as it likes."""
    runs_code: bool = False
    extra: str | None = None
    bf16: bool = False
    alone: bool = False
    """It needs its workers idle, and keeps the devices that it does not use from others."""
    avoid: tuple[str, ...] = ()
    """The ids of workers whose disks were too small. It goes there only if no other will do."""
    memory: MemoryNeed | None = None
    more_than: int = 0
    """The memory of a GPU that it has outgrown."""
    guessed_bytes: int = 0
    """Its estimate is still to come. It waits for that where this much might not fit."""

    @property
    def may_borrow(self) -> bool:
        """Users' code may lose work when it is stopped, and a job that shrinks would stay small."""
        return not (self.runs_code or self.alone or self.min_devices)

    @property
    def least_devices(self) -> int:
        return self.min_devices or (self.nodes if self.devices == "all" else self.devices)


@dataclass(frozen=True)
class WaitingJob:
    id: str
    """An older job has a smaller id."""
    owner: str
    priority: int
    demand: Demand
    urgency: int = 0
    """The priority as it counts between owners: see `urgency_of`."""
    reserving: bool = False
    """The last plan kept devices for it."""
    may_borrow: bool = False
    """It can be stopped at any time without loss, so it may use devices kept for another job."""


@dataclass(frozen=True)
class RunningJob:
    id: str
    owner: str
    priority: int = 0
    urgency: int = 0
    stopping: bool = False
    """It will give up its devices shortly."""
    lender: str | None = None
    """The job that it started ahead of, and is to give way to: see `Loans`."""


def urgency_of(priority: int, *, by_admin: bool) -> int:
    return max(priority, 0) if by_admin else 0


@dataclass(frozen=True, eq=False)
class KnownWorker:
    id: str
    name: str
    accelerator: Accelerator
    holders: Sequence[RunningJob | None]
    """For each device."""
    status: Literal["online", "draining", "offline"] = "online"
    long_gone: bool = False
    """Offline for too long to be waited for."""
    sees: Mapping[str, bool] = field(default_factory=dict)
    """Whether it has each folder that it was asked about."""
    versions: str = ""
    """Those of Trainport and torch, in words. Only workers with the same ones share a job."""
    has_bf16: bool = False
    allows_code: bool = False
    extras: Sequence[str] = ()
    withdrawn: Mapping[int, str] = field(default_factory=dict)
    """The devices that take no new job, each with the code of its problem."""
    serving: Mapping[int, str] = field(default_factory=dict)
    """Those of them that endpoints hold, with their names. No job may count on their end."""
    is_sliced: bool = False
    """It has MIG slices, so each job gets one device."""
    memory: Sequence[int | None] = ()
    """For each device, where it is known. For a CPU slot, that of the whole machine."""
    estimates: bool = False
    """Whether it can estimate a job's memory."""
    is_storing: bool = False
    """It is sending the results of a job that holds no device any more."""

    @cached_property
    def working(self) -> dict[int, RunningJob | None]:
        """The holders of the other devices, by index."""
        return {i: job for i, job in enumerate(self.holders) if i not in self.withdrawn}

    @cached_property
    def size(self) -> int:
        """The most devices that it can give to one job."""
        count = len(self.holders) - len(self.withdrawn)
        return min(1, count) if self.is_sliced else count


Shares = dict[str, list[int]]
"""Devices, by the id of their worker. The first worker is node 0."""


@dataclass(frozen=True)
class Start:
    job_id: str
    shares: Shares
    lender: str | None = None


@dataclass(frozen=True)
class Plan:
    starts: list[Start] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    """What each of the other jobs waits for."""
    reserving: set[str] = field(default_factory=set)
    """Those of them for which devices are kept. The next plan must be told."""
    preempt: dict[str, str] = field(default_factory=dict)
    """The running jobs to stop, each with the job that it makes way for."""
