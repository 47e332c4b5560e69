"""Hands errands to workers. They live in memory, for as long as their callers wait."""

import secrets
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from service.errors import Rejection, quoted
from service.signals import ERRANDS, Signals
from service.storage import Upload
from trainport.protocol import MAX_ERRANDS_PER_WORKER, Errand, SyncRequest, WorkerOffer
from trainport.resources import JobError
from trainport.spec import Accelerator

_ANSWERS_REMEMBERED = 1000

Boot = tuple[str, str, int]


def boot_of(offer: WorkerOffer) -> Boot:
    return offer.name, offer.instance, offer.boot


@dataclass(frozen=True)
class Needs:
    kind: Literal["predict", "export", "check"]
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
        )


@dataclass(eq=False)
class Ticket:
    describe: Callable[[str, str], Errand]
    """Makes the errand from its id and the URL of `folder`."""
    folder: Path
    """The files that the worker may fetch."""
    needs: Needs
    errand: Errand | None = None
    holder: Boot | None = None
    answer: Upload | JobError | None = None


class Errands:
    """Used on the event loop only."""

    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._open: list[Ticket] = []
        self._answered: deque[str] = deque(maxlen=_ANSWERS_REMEMBERED)

    @property
    def any_waiting(self) -> bool:
        return any(ticket.holder is None for ticket in self._open)

    @contextmanager
    def posted(self, ticket: Ticket) -> Iterator[None]:
        self._open.append(ticket)
        self._signals.wake([ERRANDS])
        try:
            yield
        finally:
            if ticket in self._open:
                self._open.remove(ticket)
                self._signals.wake([ERRANDS])

    def take_back(self, ticket: Ticket) -> None:
        """The next worker gets it under a new id, so that the last one's writes are refused."""
        ticket.errand = ticket.holder = None
        self._signals.wake([ERRANDS])

    def orders(self, request: SyncRequest) -> tuple[list[Errand], list[str]]:
        """The errands that the caller should begin, and the ids of those that it should kill."""
        boot = boot_of(request.worker)
        own = [t.errand for t in self._open if t.holder == boot and t.errand]
        for ticket in () if request.leaving else self._open:
            # Checks are counted apart, so that slow code holds up nobody's predictions.
            alike = sum(
                (errand.kind == "check") == (ticket.needs.kind == "check") for errand in own
            )
            is_free = ticket.holder is None and alike < MAX_ERRANDS_PER_WORKER
            if is_free and ticket.needs.are_met_by(request.worker):
                errand_id = f"erd_{secrets.token_hex(10)}"
                ticket.errand = ticket.describe(errand_id, f"/v1/workers/errands/{errand_id}/files")
                ticket.holder = boot
                own.append(ticket.errand)
        # An answer that was taken while this call was held leaves nothing to kill.
        strays = set(request.errands).difference(
            request.stopping, self._answered, (errand.id for errand in own)
        )
        return [errand for errand in own if errand.id not in request.errands], sorted(strays)

    def standing(self, errand_id: str) -> Ticket:
        for ticket in self._open:
            if ticket.errand and ticket.errand.id == errand_id:
                return ticket
        detail = f"The errand {quoted(errand_id)} has ended. Stop its process."
        raise Rejection(409, "errand_ended", detail)

    def answer(self, errand_id: str, answer: Upload | JobError) -> None:
        ticket = self.standing(errand_id)
        ticket.answer = answer
        self._open.remove(ticket)
        self._answered.append(errand_id)
        self._signals.wake([ERRANDS])
