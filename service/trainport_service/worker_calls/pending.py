"""Hands worker calls to workers. They live in memory, for as long as their callers wait."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainport.memory import MemoryProfile
from trainport.protocol import MAX_CALLS_PER_WORKER, SyncRequest, WorkerCall, WorkerOffer
from trainport.resources import JobError
from trainport.spec import Accelerator
from trainport_service.errors import Rejection, quoted
from trainport_service.signals import CALLS, Signals
from trainport_service.storage import Upload

_ANSWERS_REMEMBERED = 1000
# Each has places of its own, so that slow code holds up nobody's exports.
_APART = {"check": 1, "estimate": 2, "evaluate": 3}

Boot = tuple[str, str, int]


def boot_of(offer: WorkerOffer) -> Boot:
    return offer.name, offer.instance, offer.boot


@dataclass(frozen=True)
class Needs:
    kind: Literal["predict", "export", "merge", "check", "estimate", "evaluate"]
    extras: frozenset[str]
    """What the worker must have installed."""
    code: bool = False
    workers: frozenset[str] = frozenset()
    """The names that will do; any if there are none."""
    accelerator: Accelerator | None = None

    def are_met_by(self, offer: WorkerOffer) -> bool:
        return (
            self.extras.issubset(offer.extras)
            and (offer.allows_code or not self.code)
            and (offer.name in self.workers or not self.workers)
            and self.accelerator in (None, offer.accelerator)
            and (self.kind != "estimate" or offer.memory_bytes is not None)
        )


@dataclass(eq=False)
class PendingCall:
    describe: Callable[[str, str], WorkerCall]
    """Makes the worker call from its id and the URL of `folder`."""
    folder: Path
    """The files that the worker may fetch."""
    needs: Needs
    call: WorkerCall | None = None
    holder: Boot | None = None
    answer: Upload | JobError | None = None
    no_room: dict[Boot, JobError] = field(default_factory=dict)
    """What the workers said whose disks were too full for it."""

    def may_go_to(self, offer: WorkerOffer) -> bool:
        is_sound = offer.problem_of(None) is None and boot_of(offer) not in self.no_room
        return is_sound and self.needs.are_met_by(offer)


class WorkerCalls:
    """Used on the event loop only."""

    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._open: list[PendingCall] = []
        self._answered: deque[str] = deque(maxlen=_ANSWERS_REMEMBERED)
        self.profiles: dict[str, tuple[float, MemoryProfile]] = {}
        """The latest answers to `estimate`, oldest first, each with its time."""
        self.overdue: dict[str, asyncio.Task[MemoryProfile | JobError | None]] = {}
        """The estimates that go on after their dry runs have been answered."""

    @property
    def any_waiting(self) -> bool:
        return any(pending.holder is None for pending in self._open)

    @contextmanager
    def posted(self, pending: PendingCall) -> Iterator[None]:
        self._open.append(pending)
        self._signals.wake([CALLS])
        try:
            yield
        finally:
            if pending in self._open:
                self._open.remove(pending)
                self._signals.wake([CALLS])

    def take_back(self, pending: PendingCall) -> None:
        """The next worker gets it under a new id, so that the last one's writes are refused."""
        pending.call = pending.holder = None
        self._signals.wake([CALLS])

    def orders(self, request: SyncRequest) -> tuple[list[WorkerCall], list[str]]:
        """The calls that the worker should begin, and the ids of those that it should kill."""
        boot = boot_of(request.worker)
        own = [each.call for each in self._open if each.holder == boot and each.call]
        for pending in () if request.leaving else self._open:
            alike = sum(_APART.get(call.kind) == _APART.get(pending.needs.kind) for call in own)
            is_free = pending.holder is None and alike < MAX_CALLS_PER_WORKER
            if is_free and pending.may_go_to(request.worker):
                call_id = f"erd_{secrets.token_hex(10)}"
                pending.call = pending.describe(call_id, f"/v1/workers/calls/{call_id}/files")
                pending.holder = boot
                own.append(pending.call)
        # An answer that was taken while this call was held leaves nothing to kill.
        strays = set(request.calls).difference(
            request.stopping, self._answered, (call.id for call in own)
        )
        return [call for call in own if call.id not in request.calls], sorted(strays)

    def standing(self, call_id: str) -> PendingCall:
        for pending in self._open:
            if pending.call and pending.call.id == call_id:
                return pending
        detail = f"The worker call {quoted(call_id)} has ended. Stop its process."
        raise Rejection(409, "errand_ended", detail)

    def answer(self, call_id: str, answer: Upload | JobError) -> None:
        pending = self.standing(call_id)
        self._answered.append(call_id)
        if isinstance(answer, JobError) and answer.code == "disk_full" and pending.holder:
            pending.no_room[pending.holder] = answer
            self.take_back(pending)
            return
        pending.answer = answer
        self._open.remove(pending)
        self._signals.wake([CALLS])
