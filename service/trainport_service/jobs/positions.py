"""A queued job's place in its owner's queue. One index answers, and only its front is read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, tuple_
from sqlmodel import col, func, select

from trainport_service.tables import JobRow

MAX_POSITION = 10_000

_ORDER = col(JobRow.niceness), col(JobRow.id)
_QUEUE = (
    select(JobRow.id)
    .where(JobRow.owner == bindparam("owner"), JobRow.status == "queued")
    .order_by(*_ORDER)
    .limit(bindparam("limit"))
)
_FIRST = tuple_(bindparam("first_niceness"), bindparam("first"))
_LAST = tuple_(bindparam("last_niceness"), bindparam("last"))
_AHEAD = select(func.count()).select_from(_QUEUE.where(tuple_(*_ORDER) < _FIRST).subquery())
_BETWEEN = _QUEUE.where(tuple_(*_ORDER) >= _FIRST, tuple_(*_ORDER) <= _LAST)


def positions(connection: Connection, queued: Sequence[Row[Any]]) -> dict[str, int]:
    """From 1. Jobs beyond `MAX_POSITION` are left out."""
    by_owner: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for job in queued:
        by_owner[job.owner].append((job.niceness, job.id))
    places: dict[str, int] = {}
    for owner, jobs in by_owner.items():
        (niceness, first), (last_niceness, last) = min(jobs), max(jobs)
        values = {"owner": owner, "first_niceness": niceness, "first": first, "limit": MAX_POSITION}
        ahead = connection.execute(_AHEAD, values).scalar_one()
        values |= {"last_niceness": last_niceness, "last": last}
        ids = connection.scalars(_BETWEEN, values).all() if len(jobs) > 1 else [first]
        places |= {job_id: place for place, job_id in enumerate(ids, ahead + 1)}
    return {job_id: place for job_id, place in places.items() if place <= MAX_POSITION}
