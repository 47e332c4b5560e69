"""Reads the part of the queue that could start, in a time that does not grow with its length.

Jobs with the same owner and the same demand share a lane. None of them can pass another, so a plan
needs only the first few of each lane.
"""

from collections.abc import Iterator
from functools import lru_cache

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam
from sqlmodel import col, select

from service.scheduler import Demand, WaitingJob
from service.tables import JobRow
from trainport.spec import ResolvedParallel

_LANE = TypeAdapter(tuple[str, Demand])
_MIN_ROWS_PER_QUERY = 16
_FROM_NEXT_LANE = (
    select(JobRow.lane, JobRow.niceness, JobRow.id)
    .where(
        JobRow.status == "queued",
        col(JobRow.lane) > bindparam("after"),
        col(JobRow.retry_at).is_(None),
    )
    .order_by(col(JobRow.lane), col(JobRow.niceness), col(JobRow.id))
    .limit(bindparam("limit"))
)


def lane_of(owner: str, parallel: ResolvedParallel, folders: list[str]) -> str:
    demand = Demand(
        parallel.devices,
        tuple(parallel.device_ids) if parallel.device_ids else None,
        parallel.accelerator,
        tuple(parallel.workers) if parallel.workers else None,
        tuple(folders),
    )
    return _LANE.dump_json((owner, demand)).decode()


def fronts(connection: Connection, depth: int) -> Iterator[tuple[str, WaitingJob]]:
    """At least the first `depth` jobs of every lane, in order, each with its lane."""
    limit, after = max(depth, _MIN_ROWS_PER_QUERY), ""
    while True:
        rows = connection.execute(_FROM_NEXT_LANE, {"after": after, "limit": limit}).all()
        is_last = len(rows) < limit
        if not is_last and rows[0].lane != rows[-1].lane:
            # The limit may have cut the last lane short, so the next query begins with it.
            rows = [row for row in rows if row.lane != rows[-1].lane]
        for lane, niceness, job_id in rows:
            owner, demand = _parse(lane)
            yield lane, WaitingJob(job_id, owner, -niceness, demand)
        if is_last:
            return
        after = rows[-1].lane


@lru_cache(maxsize=1024)
def _parse(lane: str) -> tuple[str, Demand]:
    return _LANE.validate_json(lane)
