"""Shows the scheduler the queue and the workers, and starts the jobs that it picks."""

from dataclasses import dataclass, field
from datetime import datetime

from sqlalchemy import Connection
from sqlmodel import col, func, select

from service import lanes, queue
from service.change import Change
from service.scheduler import BEHIND, OnlineWorker, plan
from service.tables import AssignmentRow, JobRow, WorkerRow
from trainport.resources import StatusChange

MAX_FOLDERS_LOOKED_FOR = 1000

_ONLINE = select(WorkerRow.id, col(WorkerRow.offer), WorkerRow.leaving, col(WorkerRow.sees)).where(
    col(WorkerRow.online)
)
_HELD = (
    select(AssignmentRow.worker_id, AssignmentRow.devices, JobRow.owner)
    .join(JobRow, col(JobRow.id) == AssignmentRow.job_id)
    .where(col(AssignmentRow.finished_at).is_(None))
)
_NEXT_RETRY = select(func.min(JobRow.retry_at)).where(col(JobRow.retry_at).is_not(None))


@dataclass(frozen=True)
class Outlook:
    """What the last plan found. It lives in memory, as one change can alter every job's reason."""

    by_job: dict[str, str] = field(default_factory=dict)
    by_lane: dict[str, str] = field(default_factory=dict)
    """For the jobs so far back that the plan did not look at them."""
    next_retry_at: datetime | None = None
    folders: list[str] = field(default_factory=list)
    """What the jobs that wait will read in place."""

    def reason(self, job_id: str, lane: str) -> str:
        return self.by_job.get(job_id) or self.by_lane.get(lane, BEHIND)


def dispatch(change: Change) -> Outlook:
    change.session.flush()
    connection = change.session.connection()
    workers = _online_workers(connection)
    free = sum(worker.holders.count(None) for worker in workers)
    # Beyond those that may start: the one that is blocked first, and one to speak for the rest.
    waiting = list(lanes.fronts(connection, depth=free + 2))
    decided = plan((job for _, job in waiting), workers)
    for start in decided.starts:
        worker = change.session.get_one(WorkerRow, start.worker_id)
        queue.start(change, queue.find(change, start.job_id), worker, start.devices)
    folders = {
        folder for _, job in waiting if job.id in decided.reasons for folder in job.demand.folders
    }
    outlook = Outlook(
        by_job=decided.reasons,
        by_lane={lane: decided.reasons.get(job.id, BEHIND) for lane, job in waiting},
        next_retry_at=connection.scalar(_NEXT_RETRY),
        folders=sorted(folders)[:MAX_FOLDERS_LOOKED_FOR],
    )
    change.woken |= {("worker", each.id) for each in workers if not folders <= each.sees.keys()}
    _explain_waits(change, outlook)
    return outlook


def _online_workers(connection: Connection) -> list[OnlineWorker]:
    owners = {
        (worker_id, index): owner
        for worker_id, devices, owner in connection.execute(_HELD)
        for index in devices
    }
    return [
        OnlineWorker(
            worker_id,
            offer.name,
            offer.accelerator,
            holders=[owners.get((worker_id, index)) for index in range(len(offer.devices))],
            draining=leaving,
            sees=sees,
        )
        for worker_id, offer, leaving, sees in connection.execute(_ONLINE)
    ]


def _explain_waits(change: Change, outlook: Outlook) -> None:
    """Let the event that queues a job say what it waits for, for those who only read events."""
    for event in change.events:
        job, data = event.job, event.data
        if isinstance(data, StatusChange) and job.status == "queued" and not job.retry_at:
            reasons = filter(None, [data.status_reason, outlook.reason(job.id, job.lane)])
            event.data = data.model_copy(update={"status_reason": " ".join(reasons)})
