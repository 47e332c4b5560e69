"""The list of known workers, as admins keep it: draining and forgetting."""

from datetime import timedelta

from sqlmodel import Session, col, delete, select

from trainport.refusal import suggest
from trainport_service.database.change import Change
from trainport_service.errors import Rejection, quoted
from trainport_service.jobs import attempts
from trainport_service.signals import WORKERS
from trainport_service.tables import AssignmentRow, WorkerRow

MAX_OFFLINE_KEPT = 100
OFFLINE_KEPT_FOR = timedelta(days=30)


def find(session: Session, name: str) -> WorkerRow:
    """By name, or else by id."""
    named = session.exec(select(WorkerRow).where(WorkerRow.name == name)).first()
    if worker := named or session.get(WorkerRow, name):
        return worker
    names = session.exec(select(WorkerRow.name)).all()
    advice = suggest(name, names) if names else "No worker has called yet."
    raise Rejection(404, "not_found", f"There is no worker {quoted(name)}. {advice}")


def set_drained(change: Change, name: str, *, drained: bool) -> None:
    worker = find(change.session, name)
    if worker.drained != drained:
        worker.drained, change.replan = drained, True
        change.woken.add(WORKERS)
        change.log_lines.append(f"worker {worker.name} is {'' if drained else 'un'}drained")


def forget(change: Change, name: str) -> None:
    worker = find(change.session, name)
    if worker.online:
        detail = f"The worker {quoted(worker.name)} is online. Stop it first."
        raise Rejection(409, "worker_online", detail)
    if _is_needed(change.session, worker):
        detail = f"A job that {quoted(worker.name)} ran with others is still ending. Try again."
        raise Rejection(409, "worker_online", detail)
    _remove(change, worker)


def forget_stale(change: Change) -> None:
    """Called for each new name, since a batch system may never use one twice."""
    offline = select(WorkerRow).where(~col(WorkerRow.online), ~col(WorkerRow.drained))
    latest_first = change.session.exec(offline.order_by(col(WorkerRow.last_seen_at).desc())).all()
    for place, worker in enumerate(latest_first):
        is_stale = place >= MAX_OFFLINE_KEPT or worker.last_seen_at < change.now - OFFLINE_KEPT_FOR
        if is_stale and not _is_needed(change.session, worker):
            _remove(change, worker)


def _is_needed(session: Session, worker: WorkerRow) -> bool:
    """Whether its part in an attempt has yet to be weighed against those of other workers."""
    open_attempts = select(AssignmentRow.job_id, AssignmentRow.attempt).where(
        col(AssignmentRow.finished_at).is_(None)
    )
    return any(
        part.worker_id == worker.id
        for job_id, attempt in set(session.exec(open_attempts))
        for part in attempts.parts(session, job_id, attempt)
    )


def _remove(change: Change, worker: WorkerRow) -> None:
    change.session.exec(delete(AssignmentRow).where(col(AssignmentRow.worker_id) == worker.id))
    change.session.delete(worker)
    change.replan = True
    change.log_lines.append(f"worker {worker.name} is forgotten")
