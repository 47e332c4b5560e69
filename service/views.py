"""Turns rows into the resources that users see."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

from sqlalchemy import Row, bindparam
from sqlmodel import Session, col, select

from service import roster, workers
from service.dispatch import Outlook
from service.errors import Rejection, no_such_job, quoted
from service.leases import Leases
from service.positions import positions
from service.tables import (
    ArtifactRow,
    AssignmentRow,
    AttemptRow,
    EpochRow,
    JobRow,
    TagRow,
    WorkerRow,
)
from trainport.protocol import DeviceUsage
from trainport.refusal import suggest
from trainport.resources import Artifact, Attempt, Device, Epoch, Job, JobStatus, Page, Worker
from trainport.spec import MAX_DEVICES

ATTEMPTS_SHOWN = 20

Item = TypeVar("Item")

_JOB = select(JobRow).where(JobRow.id == bindparam("job_id"))
_EXISTS = select(JobRow.id).where(JobRow.id == bindparam("job_id"))
_ATTEMPTS = (
    select(AttemptRow)
    .join(JobRow, col(JobRow.id) == AttemptRow.job_id)
    .where(
        col(JobRow.id).in_(bindparam("job_ids", expanding=True)),
        AttemptRow.number > JobRow.attempt - ATTEMPTS_SHOWN,
    )
    .order_by(col(AttemptRow.number))
)


def page(items: Sequence[Item], limit: int) -> Page[Item]:
    """A page from a query that asked for one item more than `limit`."""
    return Page(data=list(items[:limit]), has_more=len(items) > limit)


def require_job(session: Session, job_id: str) -> None:
    if session.connection().scalar(_EXISTS, {"job_id": job_id}) is None:
        raise no_such_job(job_id)


def job(session: Session, outlook: Outlook, job_id: str) -> Job:
    rows = session.connection().execute(_JOB, {"job_id": job_id}).all()
    if not rows:
        raise no_such_job(job_id)
    return _jobs(session, outlook, rows)[0]


def jobs(
    session: Session,
    outlook: Outlook,
    *,
    status: JobStatus | None,
    owner: str | None,
    tag: str | None,
    after: str | None,
    limit: int,
    group_id: str | None = None,
) -> Page[Job]:
    wanted = [(JobRow.status, status), (JobRow.owner, owner), (JobRow.group_id, group_id)]
    conditions = [col(column) == value for column, value in wanted if value is not None]
    job_id = col(JobRow.id)
    if tag is not None:
        # Not a join, which the planner may begin from the far longer list of an owner's jobs.
        job_id = col(TagRow.job_id)
        matches = select(JobRow.id).where(JobRow.id == job_id, *conditions).correlate(TagRow)
        conditions = [col(TagRow.tag) == tag, matches.exists()]
    if after is not None:
        conditions.append(job_id < after)
    ids = select(job_id).where(*conditions).order_by(job_id.desc()).limit(limit + 1).correlate(None)
    query = select(JobRow).where(col(JobRow.id).in_(ids)).order_by(col(JobRow.id).desc())
    rows = session.connection().execute(query).all()
    return page(_jobs(session, outlook, rows), limit)


def epochs(session: Session, job_id: str, after: int, limit: int) -> Page[Epoch]:
    require_job(session, job_id)
    query = select(col(EpochRow.record)).where(EpochRow.job_id == job_id, EpochRow.epoch > after)
    return page(session.exec(query.order_by(col(EpochRow.epoch)).limit(limit + 1)).all(), limit)


def artifacts(session: Session, job_id: str, after: str, limit: int) -> Page[Artifact]:
    require_job(session, job_id)
    query = select(ArtifactRow).where(ArtifactRow.job_id == job_id, ArtifactRow.name > after)
    rows = session.exec(query.order_by(col(ArtifactRow.name)).limit(limit + 1))
    return page([Artifact.model_validate(row, from_attributes=True) for row in rows], limit)


def artifact(session: Session, job_id: str, name: str) -> ArtifactRow:
    if row := session.get(ArtifactRow, {"job_id": job_id, "name": name}):
        return row
    names = [other.name for other in artifacts(session, job_id, "", 100).data]
    advice = suggest(name, names) if names else "It has none yet: they are stored as it ends."
    raise Rejection(404, "not_found", f"The job has no artifact {quoted(name)}. {advice}")


def all_workers(session: Session, leases: Leases) -> list[Worker]:
    holders = _holders(session)
    return [
        _worker(row, holders, leases)
        for row in session.exec(select(WorkerRow).order_by(col(WorkerRow.name)))
    ]


def worker(session: Session, leases: Leases, name: str) -> Worker:
    return _worker(roster.find(session, name), _holders(session), leases)


def _holders(session: Session) -> dict[tuple[str, int], str]:
    """A job that runs alone holds all the devices of its workers."""
    held = (
        select(AssignmentRow, JobRow.alone)
        .join(JobRow, col(JobRow.id) == AssignmentRow.job_id)
        .where(col(AssignmentRow.finished_at).is_(None))
    )
    return {
        (assignment.worker_id, index): assignment.job_id
        for assignment, is_alone in session.exec(held)
        for index in (range(MAX_DEVICES) if is_alone else assignment.devices)
    }


def _jobs(session: Session, outlook: Outlook, rows: Sequence[Row[Any]]) -> list[Job]:
    attempts: defaultdict[str, list[Attempt]] = defaultdict(list)
    if started := [row.id for row in rows if row.attempt]:
        for attempt in session.connection().execute(_ATTEMPTS, {"job_ids": started}):
            attempts[attempt.job_id].append(Attempt.model_validate(attempt._asdict()))

    places = positions(session.connection(), [row for row in rows if row.status == "queued"])

    def describe(row: Row[Any]) -> Job:
        fields = row._asdict() | {
            "name": row.spec["name"],
            "queue_position": places.get(row.id),
            "attempts": attempts[row.id],
            "placement": attempts[row.id][-1].placement if row.attempt else None,
        }
        if row.status == "queued" and row.retry_at is None:
            fields["status_reason"] = outlook.reason(row.id, row.lane)
        return Job.model_validate(fields)

    return [describe(row) for row in rows]


def _worker(row: WorkerRow, holders: dict[tuple[str, int], str], leases: Leases) -> Worker:
    offer, status = row.offer, workers.status_of(row)
    usage = dict(enumerate(leases.usage.get(row.id, []) if row.online else []))
    devices = [
        Device(
            id=f"{offer.accelerator}:{index}",
            name=device.name,
            memory_bytes=device.memory_bytes,
            job_id=holders.get((row.id, index)),
            **usage.get(index, DeviceUsage()).model_dump(),
        )
        for index, device in enumerate(offer.devices)
    ]
    return Worker(
        id=row.id,
        name=row.name,
        status=status,
        drained=row.drained,
        accelerator=offer.accelerator,
        devices=devices,
        free_devices=sum(device.job_id is None for device in devices) if status == "online" else 0,
        version=offer.version,
        torch_version=offer.torch_version,
        last_seen_at=leases.last_seen(row.id) or row.last_seen_at,
    )
