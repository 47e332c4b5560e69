"""Each job's append-only log of events."""

from dataclasses import dataclass

from pydantic import TypeAdapter
from sqlalchemy import bindparam, insert
from sqlmodel import Session, col, select

from trainport.events import Event
from trainport.resources import AT_REST, JobWarning, Resource
from trainport_service.database.change import Change, NewEvent
from trainport_service.errors import no_such
from trainport_service.tables import EventRow, JobRow

MAX_WARNINGS_SHOWN = 100

_EVENTS = TypeAdapter(list[Event])
_INSERT = insert(EventRow)
_STATE = select(JobRow.status, JobRow.last_event_id).where(JobRow.id == bindparam("job_id"))
_AFTER = (
    select(EventRow)
    .where(EventRow.job_id == bindparam("job_id"), col(EventRow.id) > bindparam("after"))
    .order_by(col(EventRow.id))
    .limit(bindparam("limit"))
)


def emit(change: Change, job: JobRow, kind: str, data: Resource) -> None:
    job.last_event_id += 1
    change.events.append(NewEvent(job, job.last_event_id, kind, job.attempt, data))
    change.woken.add(("events", job.id))


def warn(change: Change, job: JobRow, warning: JobWarning) -> None:
    emit(change, job, "warning", warning)
    if warning not in job.warnings:
        job.warnings = [*job.warnings, warning][-MAX_WARNINGS_SHOWN:]


def store(change: Change) -> None:
    """Write a change's events, all in one statement."""
    rows = [
        {
            "job_id": event.job.id,
            "id": event.id,
            "type": event.type,
            "attempt": event.attempt,
            "created_at": change.now,
            "data": event.data,
        }
        for event in change.events
    ]
    if rows:
        change.session.connection().execute(_INSERT, rows)


@dataclass(frozen=True)
class Batch:
    events: list[Event]
    has_more: bool
    at_rest: bool
    """Whether the job had ended or paused when these were read."""


def read(session: Session, job_id: str, after: int, limit: int) -> Batch:
    connection = session.connection()
    job = connection.execute(_STATE, {"job_id": job_id}).first()
    if job is None:
        raise no_such("job", job_id)
    rows = connection.execute(_AFTER, {"job_id": job_id, "after": after, "limit": limit})
    events = _EVENTS.validate_python([row._asdict() for row in rows])
    return Batch(events, after + limit < job.last_event_id, job.status in AT_REST)
