"""Reads the part of the queue that could start, in a time that does not grow with its length.

Jobs with the same owner and the same demand share a lane. None of them can pass another, so a plan
needs only the first few of each lane.
"""

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import lru_cache

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam
from sqlmodel import col, select

from trainport.memory import MemoryProfile, Setup, estimate
from trainport.memory_choices import most_frugal
from trainport.script_spec import AnyResolved
from trainport.spec import ResolvedSpec
from trainport_service.scheduling.model import Demand, MemoryNeed, WaitingJob, urgency_of
from trainport_service.tables import JobRow

_LANE = TypeAdapter(tuple[str, bool, Demand])
_MIN_ROWS_PER_QUERY = 16
_IN_ORDER = (
    select(JobRow.lane, JobRow.niceness, JobRow.id)
    .where(JobRow.status == "queued", col(JobRow.retry_at).is_(None))
    .order_by(col(JobRow.lane), col(JobRow.niceness), col(JobRow.id))
    .limit(bindparam("limit"))
)
_FROM_NEXT_LANE = _IN_ORDER.where(col(JobRow.lane) > bindparam("after"))
_URGENT = _IN_ORDER.where(JobRow.lane == bindparam("lane"), JobRow.niceness < 0)


def lane_of(job: JobRow, spec: AnyResolved, avoid: tuple[str, ...] = ()) -> str:
    lane = job.owner, job.by_admin, replace(demand_of(job, spec), avoid=avoid)
    return _LANE.dump_json(lane, exclude_defaults=True).decode()


def demand_of(job: JobRow, spec: AnyResolved) -> Demand:
    least = spec.parallel.min_devices if job.may_shrink else None
    profile = job.memory_profile
    return replace(
        demand_in(spec),
        folders=tuple(job.folders),
        min_devices=least,
        alone=job.alone,
        memory=need_of(spec, profile) if profile and isinstance(spec, ResolvedSpec) else None,
        more_than=job.too_small_bytes or 0,
        guessed_bytes=job.guessed_bytes or 0,
    )


def need_of(spec: ResolvedSpec, profile: MemoryProfile) -> MemoryNeed:
    alone, on_two, on_four = (
        estimate(profile, most_frugal(spec, profile, devices)).at_least for devices in (1, 2, 4)
    )
    shared = 4 * max(0, on_two - on_four)
    devices = 1 if spec.parallel.devices == "all" else spec.parallel.devices
    as_asked = estimate(profile, Setup.of(spec, profile, devices)).peak
    return MemoryNeed(profile.accelerator, alone, on_two - shared // 2, shared, as_asked)


def demand_in(spec: AnyResolved) -> Demand:
    """As far as the spec alone tells it."""
    parallel = spec.parallel
    training = spec if isinstance(spec, ResolvedSpec) else None
    return Demand(
        parallel.devices,
        tuple(parallel.device_ids) if parallel.device_ids else None,
        parallel.accelerator,
        tuple(parallel.workers) if parallel.workers else None,
        nodes=parallel.nodes,
        runs_code=spec.runs_code,
        extra=training.model.extra if training else None,
        bf16=training is not None and training.precision == "bf16",
    )


def fronts(
    connection: Connection, depth: int, urgent_depth: int, reserving: Container[str]
) -> Iterator[tuple[str, WaitingJob]]:
    """At least the first `depth` jobs of every lane, in order, each with its lane. Urgent jobs
    need no free device to start, so of them there are up to `urgent_depth`."""
    limit, after = max(depth, _MIN_ROWS_PER_QUERY), ""
    while True:
        rows = connection.execute(_FROM_NEXT_LANE, {"after": after, "limit": limit}).all()
        is_last = len(rows) < limit
        if not is_last and rows[0].lane != rows[-1].lane:
            # The limit may have cut the last lane short, so the next query begins with it.
            rows = [row for row in rows if row.lane != rows[-1].lane]
        elif not is_last and urgent_depth > limit and _waiting(*rows[-1], reserving).urgency:
            rows = connection.execute(_URGENT, {"lane": rows[0].lane, "limit": urgent_depth}).all()
        for lane, niceness, job_id in rows:
            yield lane, _waiting(lane, niceness, job_id, reserving)
        if is_last:
            return
        after = rows[-1].lane


def _waiting(lane: str, niceness: int, job_id: str, reserving: Container[str]) -> WaitingJob:
    owner, by_admin, demand = _parse(lane)
    urgency = urgency_of(-niceness, by_admin=by_admin)
    return WaitingJob(
        job_id, owner, -niceness, demand, urgency, job_id in reserving, demand.may_borrow
    )


@lru_cache(maxsize=1024)
def _parse(lane: str) -> tuple[str, bool, Demand]:
    return _LANE.validate_json(lane)
