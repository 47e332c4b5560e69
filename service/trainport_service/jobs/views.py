"""Turns jobs' rows into the resources that users see."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, bindparam
from sqlmodel import Session, col, select

from trainport.kinds import best_by
from trainport.refusal import suggest
from trainport.resources import Artifact, Attempt, Epoch, Job, Page, StepPoint
from trainport_service.database.pages import page
from trainport_service.errors import Rejection, no_such, quoted
from trainport_service.jobs.best import best_of
from trainport_service.jobs.inputs import shown_spec
from trainport_service.jobs.listing import Listing, job_ids
from trainport_service.scheduling.dispatch import Outlook
from trainport_service.tables import ArtifactRow, AttemptRow, EpochRow, JobRow

ATTEMPTS_SHOWN = 20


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


def require_job(session: Session, job_id: str) -> None:
    if session.connection().scalar(_EXISTS, {"job_id": job_id}) is None:
        raise no_such("job", job_id)


def job(session: Session, outlook: Outlook, job_id: str) -> Job:
    rows = session.connection().execute(_JOB, {"job_id": job_id}).all()
    if not rows:
        raise no_such("job", job_id)
    return _jobs(session, outlook, rows)[0]


def jobs(session: Session, outlook: Outlook, *, limit: int, **listing: Any) -> Page[Job]:
    """`listing` has fields of `Listing`."""
    ids = job_ids(session.connection(), Listing(**listing), limit + 1)
    found = session.connection().execute(select(JobRow).where(col(JobRow.id).in_(ids)))
    rows = {row.id: row for row in found}
    return page(_jobs(session, outlook, [rows[job_id] for job_id in ids]), limit)


def submitted_spec(session: Session, job_id: str) -> dict[str, Any]:
    row = session.get(JobRow, job_id)
    if row is None:
        raise no_such("job", job_id)
    return shown_spec(job_id, row.submitted_spec)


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


def _best_step(point: StepPoint | None, best: Epoch | None, task: str | None) -> StepPoint | None:
    if point is None or point.val_loss is None or best is None or best.val_loss is None:
        return point
    both: list[Epoch | StepPoint | None] = [point, best]
    return point if best_of(both, best_by(task)) is point else None


def _jobs(session: Session, outlook: Outlook, rows: Sequence[Row[Any]]) -> list[Job]:
    attempts: defaultdict[str, list[Attempt]] = defaultdict(list)
    if started := [row.id for row in rows if row.attempt]:
        for attempt in session.connection().execute(_ATTEMPTS, {"job_ids": started}):
            attempts[attempt.job_id].append(Attempt.model_validate(attempt._asdict()))

    def describe(row: Row[Any]) -> Job:
        fields = row._asdict() | {
            "name": row.spec["name"],
            "spec": shown_spec(row.id, row.spec),
            "best_step": _best_step(row.best_point, row.best, row.spec.get("task")),
            "attempts": attempts[row.id],
            "placement": attempts[row.id][-1].placement if row.attempt else None,
        }
        if row.status == "queued":
            fields["queue_position"] = outlook.positions.of(row.owner, row.niceness, row.id)
            if row.retry_at is None:
                fields["status_reason"] = outlook.reason(row.id, row.lane)
        return Job.model_validate(fields)

    return [describe(row) for row in rows]
