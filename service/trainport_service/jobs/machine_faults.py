"""What becomes of a job when a disk fills or a device fails under it.

One such fault is the machine's, and costs the job nothing. A job that they follow from machine to
machine is their likely cause, and must end before it has taken the whole cluster down.
"""

from dataclasses import dataclass, replace
from itertools import takewhile

from sqlmodel import Session, col, select

from trainport.resources import AT_REST, JobError
from trainport.script_spec import ANY_JOB, AnyResolved
from trainport_service.database.change import Change
from trainport_service.scheduling.known import known_worker
from trainport_service.scheduling.lanes import demand_of
from trainport_service.scheduling.suitability import suitable
from trainport_service.tables import AssignmentRow, AttemptRow, JobRow, WorkerRow

LEAST_FAULTS_ALLOWED = 3


@dataclass(frozen=True)
class Trail:
    """The faults that a job has met since it was submitted or resumed, the present one too."""

    faults: int
    """Those since it last got further: a long job meets many that have nothing in common."""
    lasting: int
    """Those that have not passed: the devices and disks that are still down, or were too small."""
    full_workers: tuple[str, ...]
    """The ids of the workers whose disks were too small for it."""


def trail_of(session: Session, job: JobRow) -> Trail:
    newest_first = session.exec(
        select(AttemptRow.number, AttemptRow.end_reason)
        .where(AttemptRow.job_id == job.id)
        .order_by(col(AttemptRow.number).desc())
    ).all()
    numbers = [number for number, _ in takewhile(lambda row: row[1] not in AT_REST, newest_first)]
    parts = select(AssignmentRow).where(
        AssignmentRow.job_id == job.id, AssignmentRow.attempt >= numbers[-1]
    )
    faulty, down, full = set(), set(), []
    for part in session.exec(parts).all():
        outcome = part.ending.outcome if part.ending else None
        if outcome == "out_of_disk":
            faulty.add(part.attempt)
            full.append(part.worker_id)
        elif outcome == "machine_fault":
            faulty.add(part.attempt)
            offer = session.get_one(WorkerRow, part.worker_id).offer
            problems = filter(None, map(offer.problem_of, part.devices))
            down |= {(part.worker_id, problem.device) for problem in problems}
    recent = sum(attempt >= job.checkpoint_attempt for attempt in faulty)
    return Trail(recent, min(len(faulty), len(down) + len(full)), tuple(sorted(set(full))))


def is_to_blame(change: Change, job: JobRow, spec: AnyResolved, trail: Trail) -> bool:
    """After as many faults as it has attempts, or after two that last and leave it no worker."""
    if trail.faults >= max(LEAST_FAULTS_ALLOWED, spec.max_attempts):
        return True
    if trail.lasting < 2:
        return False
    known = [known_worker(row, change.now) for row in change.session.exec(select(WorkerRow))]
    untried = [
        replace(worker, status="online")
        for worker in known
        if not worker.long_gone and worker.id not in trail.full_workers
    ]
    return isinstance(suitable(replace(demand_of(job, spec), folders=()), untried), str)


def final_error(error: JobError, trail: Trail) -> JobError:
    if error.code == "disk_full":
        advice = "It may need more room than the workers have. Make room, or have it write less,"
    else:
        advice = "It may be the cause itself. Check its code and the devices,"
    message = (
        f"The machine failed under this job {max(trail.faults, trail.lasting)} times. {advice} and "
        f"then resume it. The last time: {error.message}"
    )
    return error.model_copy(update={"message": message})


def with_all_undecided(job: JobRow, spec: AnyResolved) -> AnyResolved:
    """`devices: all` became a number at the first start, and one of those may now be gone."""
    if job.last_resume:
        is_all = (job.last_resume["parallel"] or {}).get("devices") == "all"
    else:
        asked = ANY_JOB.validate_python(job.submitted_spec).parallel
        is_all = asked.devices in (None, "all") and not asked.device_ids
    if not is_all or job.group_id or spec.parallel.devices == 1:
        return spec
    return spec.model_copy(update={"parallel": spec.parallel.model_copy(update={"devices": "all"})})
