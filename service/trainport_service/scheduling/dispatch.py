"""Shows the scheduler the queue and the workers, and starts the jobs that it picks."""

from dataclasses import dataclass, field, replace
from datetime import datetime

from sqlalchemy import Connection, text
from sqlmodel import col, func, select

from trainport.events import StatusChange
from trainport_service import queue
from trainport_service.database.change import Change
from trainport_service.jobs.positions import Positions
from trainport_service.scheduler import BEHIND, ESTIMATING, plan
from trainport_service.scheduling import claims, lanes
from trainport_service.scheduling.known import PATIENCE, known_worker
from trainport_service.scheduling.model import KnownWorker, Plan, RunningJob, urgency_of
from trainport_service.scheduling.quotas import quotas
from trainport_service.signals import ESTIMATES, SERVING
from trainport_service.tables import AssignmentRow, JobRow, WorkerRow

MAX_FOLDERS_LOOKED_FOR = 1000

_NO_CODE = "The service runs no users' code now. Start it with --allow-code."
_HELD = (
    select(AssignmentRow.worker_id, AssignmentRow.devices, JobRow.id, JobRow.owner)
    .add_columns(col(JobRow.niceness), col(JobRow.by_admin), col(JobRow.status_reason))
    .add_columns(col(JobRow.alone), col(AssignmentRow.lender), col(AssignmentRow.released_at))
    .join(JobRow, col(JobRow.id) == AssignmentRow.job_id)
    .where(col(AssignmentRow.finished_at).is_(None))
)
_WORKERS = select(WorkerRow)
_RESERVING = select(JobRow.id).where(text("reserving"))
_NEXT_RETRY = select(func.min(JobRow.retry_at)).where(col(JobRow.retry_at).is_not(None))


@dataclass(frozen=True)
class Outlook:
    """What the last plan found. It lives in memory, as one change can alter every job's reason."""

    positions: Positions
    by_job: dict[str, str] = field(default_factory=dict)
    by_lane: dict[str, str] = field(default_factory=dict)
    """For the jobs so far back that the plan did not look at them."""
    next_retry_at: datetime | None = None
    """When time alone next changes the plan."""
    folders: list[str] = field(default_factory=list)
    """What the jobs that wait will read in place."""

    def reason(self, job_id: str, lane: str) -> str:
        return self.by_job.get(job_id) or self.by_lane.get(lane, BEHIND)


def dispatch(change: Change, positions: Positions) -> Outlook:
    change.session.flush()
    connection = change.session.connection()
    workers, patience_ends = known_workers(connection, change.now)
    claimed = claims.every(change.session)
    workers = claims.with_claims(claimed, workers)
    online = [worker for worker in workers if worker.status == "online"]
    reserving = set(connection.scalars(_RESERVING))
    # Beyond those that may start: the one that is blocked first, and one to speak for the rest.
    depth = sum(worker.holders.count(None) for worker in online) + 2
    urgent_depth = sum(len(worker.holders) for worker in online) + 2
    waiting = list(lanes.fronts(connection, depth, urgent_depth, reserving))
    barred = {job.id for _, job in waiting if job.demand.runs_code and not change.allows_code}
    eligible = [job for _, job in waiting if job.id not in barred]
    eligible += claims.waiting(claimed)
    decided = plan(eligible, workers, quotas(connection) if eligible else {})
    claims.grant(claimed, decided)
    if claimed:
        change.woken.add(SERVING)
    if ESTIMATING in decided.reasons.values():
        change.woken.add(ESTIMATES)
    decided.reasons.update(dict.fromkeys(barred, _NO_CODE))
    _carry_out(change, decided, reserving)
    folders = {
        folder for _, job in waiting if job.id in decided.reasons for folder in job.demand.folders
    }
    outlook = Outlook(
        positions,
        by_job=decided.reasons,
        by_lane={lane: decided.reasons.get(job.id, BEHIND) for lane, job in waiting},
        next_retry_at=min(
            filter(None, [connection.scalar(_NEXT_RETRY), *patience_ends]), default=None
        ),
        folders=sorted(folders)[:MAX_FOLDERS_LOOKED_FOR],
    )
    change.woken |= {("worker", each.id) for each in workers if not folders <= each.sees.keys()}
    _explain_waits(change, outlook)
    return outlook


def _carry_out(change: Change, decided: Plan, was_reserving: set[str]) -> None:
    for start in decided.starts:
        shares = [
            (change.session.get_one(WorkerRow, worker_id), devices)
            for worker_id, devices in start.shares.items()
        ]
        queue.start(change, queue.find(change, start.job_id), shares, start.lender)
    for victim_id, other_id in decided.preempt.items():
        queue.preempt(change, victim_id, other_id)
    for job_id in decided.reserving ^ was_reserving:
        queue.find(change, job_id).reserving = job_id in decided.reserving


def known_workers(
    connection: Connection, now: datetime
) -> tuple[list[KnownWorker], list[datetime]]:
    """Also the times at which jobs will give up waiting for an absent one's GPUs."""
    holders: dict[tuple[str, int], RunningJob] = {}
    alone: dict[str, RunningJob] = {}
    storing = set()
    for row in connection.execute(_HELD):
        if row.released_at:
            storing.add(row.worker_id)
            continue
        urgency = urgency_of(-row.niceness, by_admin=row.by_admin)
        # A running job has a reason only while it is stopping.
        stopping = bool(row.status_reason)
        job = RunningJob(row.id, row.owner, -row.niceness, urgency, stopping, row.lender)
        holders |= {(row.worker_id, index): job for index in row.devices}
        if row.alone:
            alone[row.worker_id] = job
    workers, patience_ends = [], []
    for row in connection.execute(_WORKERS):
        indices = range(len(row.offer.devices))
        known = known_worker(
            row, now, [holders.get((row.id, i), alone.get(row.id)) for i in indices]
        )
        if known.accelerator == "cuda" and not (row.online or known.long_gone):
            patience_ends.append(row.last_seen_at + PATIENCE)
        workers.append(replace(known, is_storing=True) if row.id in storing else known)
    return workers, patience_ends


def _explain_waits(change: Change, outlook: Outlook) -> None:
    """Let the event that queues a job say what it waits for, for those who only read events."""
    for event in change.events:
        job, data = event.job, event.data
        if isinstance(data, StatusChange) and job.status == "queued" and not job.retry_at:
            reasons = filter(None, [data.status_reason, outlook.reason(job.id, job.lane)])
            event.data = data.model_copy(update={"status_reason": " ".join(reasons)})
