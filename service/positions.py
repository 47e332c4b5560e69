"""A queued job's place in its owner's line. One index answers, and only its front is read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, tuple_
from sqlmodel import col, func, select

from service.tables import JobRow

MAX_POSITION = 10_000

_ORDER = col(JobRow.niceness), col(JobRow.id)
_UP_TO = (
    select(JobRow.id)
    .where(
        JobRow.owner == bindparam("owner"),
        JobRow.status == "queued",
        tuple_(*_ORDER) <= tuple_(bindparam("niceness"), bindparam("id")),
    )
    .order_by(*_ORDER)
    .limit(bindparam("limit"))
)
_COUNT = select(func.count()).select_from(_UP_TO.subquery())


def positions(connection: Connection, queued: Sequence[Row[Any]]) -> dict[str, int]:
    """From 1. Jobs beyond `MAX_POSITION` are left out."""
    by_owner: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for job in queued:
        by_owner[job.owner].append((job.niceness, job.id))
    places: dict[str, int] = {}
    for owner, jobs in by_owner.items():
        niceness, last = max(jobs)
        values = {"owner": owner, "niceness": niceness, "id": last, "limit": MAX_POSITION + 1}
        if len(jobs) == 1:
            places[last] = connection.execute(_COUNT, values).scalar_one()
        else:
            line = connection.scalars(_UP_TO, values).all()
            places |= {job_id: place for place, job_id in enumerate(line, 1)}
    return {job_id: place for job_id, place in places.items() if place <= MAX_POSITION}
