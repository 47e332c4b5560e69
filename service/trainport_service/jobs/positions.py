"""A queued job's place in its owner's queue.

A database can only count the jobs ahead one by one. So the order is also kept in memory, where a
place is found by bisection.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable
from typing import NamedTuple

from sqlmodel import Session, col, select

from trainport_service.tables import JobRow

_QUEUED = (
    select(JobRow.owner, JobRow.niceness, JobRow.id)
    .where(JobRow.status == "queued")
    .order_by(col(JobRow.niceness), col(JobRow.id))
)


class Move(NamedTuple):
    """A job has joined the queue, or left it."""

    owner: str
    niceness: int
    job_id: str
    joins: bool


class Positions:
    """Only the writer changes it, after each commit. Any thread may read it."""

    def __init__(self, session: Session) -> None:
        self._queues: dict[str, list[tuple[int, str]]] = {}
        for owner, niceness, job_id in session.connection().execute(_QUEUED):
            self._queues.setdefault(owner, []).append((niceness, job_id))
        self.total = sum(map(len, self._queues.values()))

    def apply(self, moves: Iterable[Move]) -> None:
        for owner, niceness, job_id, joins in moves:
            queue, entry = self._queues.setdefault(owner, []), (niceness, job_id)
            if joins:
                insort(queue, entry)
                self.total += 1
            elif queue[(place := bisect_left(queue, entry)) : place + 1] == [entry]:
                del queue[place]
                self.total -= 1

    def of(self, owner: str, niceness: int, job_id: str) -> int:
        """From 1. It is right even for a job whose commit has yet to be applied here."""
        return 1 + bisect_left(self._queues.get(owner, ()), (niceness, job_id))
