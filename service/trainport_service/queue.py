"""The life of a job. No other module changes a job's status.

    submit --> queued --start--> running --finish--> succeeded, failed or cancelled
                ^  ^               | |                             |
                |  +--- retry -----+ +--finish--> paused           |
                +------------------- resume --------+--------------+

`cancel` and `pause` move a queued job at once. Of a running job they only record the wish, as
`preempt` does, and `finish` honours it once every one of its workers has stopped it.

A job of a comparison or a sweep begins as `paused`, and its group queues it with `release`.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Literal

from sqlmodel import Session, col, select, update

from trainport.defaults import revise
from trainport.events import StatusChange
from trainport.memory import MemoryProfile
from trainport.memory_guess import guess
from trainport.protocol import Exited
from trainport.refusal import Refusal
from trainport.resources import (
    AT_REST,
    ENDED,
    JobError,
    JobStatus,
    JobWarning,
    Progress,
)
from trainport.script_spec import ANY_JOB, ANY_RESOLVED, AnyJob, AnyResolved
from trainport.spec import ResolvedSpec, ResumeRequest
from trainport_service import events
from trainport_service.database.change import Change
from trainport_service.database.ids import next_id
from trainport_service.errors import Rejection, key_reused, no_such
from trainport_service.jobs import attempts, checkpoints, inputs, memory, recovery, results
from trainport_service.jobs.positions import Move
from trainport_service.jobs.recovery import Failure, Retry
from trainport_service.scheduling.lanes import lane_of
from trainport_service.signals import ESTIMATES
from trainport_service.tables import AssignmentRow, JobRow, TagRow, VersionRow

MAX_QUEUED_JOBS = 100_000


@dataclass(frozen=True)
class Seat:
    """A job's place in a group. These are columns of `JobRow`."""

    group_id: str
    alone: bool
    stop_after_epoch: int | None


def submit(
    change: Change,
    owner: str,
    submitted: AnyJob,
    spec: AnyResolved,
    key: str | None = None,
    warnings: Sequence[JobWarning] = (),
    *,
    by_admin: bool = True,
    seat: Seat | None = None,
    guessed_bytes: int | Literal["by_spec"] | None = "by_spec",
) -> str:
    """Queue a job and return its id. A repeated idempotency `key` returns the first job's id."""
    if key is not None and (earlier := submitted_before(change.session, owner, submitted, key)):
        return earlier
    if change.queued_jobs >= MAX_QUEUED_JOBS:
        detail = f"{MAX_QUEUED_JOBS:,} jobs are queued, which is the limit. Wait, or cancel some."
        raise Rejection(429, "queue_full", detail)
    job = JobRow(
        id=next_id(change, JobRow, "job"),
        owner=owner,
        by_admin=by_admin,
        unchecked=inputs.needs_worker_check(spec),
        guessed_bytes=guess(spec) if guessed_bytes == "by_spec" else guessed_bytes,
        idempotency_key=key,
        submitted_spec=submitted.model_dump(mode="json", exclude_unset=True),
        niceness=-spec.priority,
        progress=Progress(epoch=0, epochs=_known_epochs(spec), step=0),
        created_at=change.now,
        **(asdict(seat) if seat else {}),
    )
    inputs.attach(change, job, spec)
    _set_spec(job, spec)
    if seat:
        _move(change, job, "paused", f"Waiting for its turn in {seat.group_id}.")
    else:
        _move(change, job, "queued")
    for warning in warnings:
        events.warn(change, job, warning)
    change.session.add_all([job, *(TagRow(tag=tag, job_id=job.id) for tag in set(spec.tags))])
    return job.id


def submitted_before(session: Session, owner: str, submitted: AnyJob, key: str) -> str | None:
    same_key = select(JobRow).where(JobRow.owner == owner, JobRow.idempotency_key == key)
    earlier = session.exec(same_key).first()
    if earlier and ANY_JOB.validate_python(earlier.submitted_spec) != submitted:
        raise key_reused(earlier.id)
    return earlier.id if earlier else None


def amend(change: Change, job: JobRow, spec: AnyResolved) -> None:
    """Change the spec of a job that has never started."""
    _set_spec(job, spec)
    change.replan = True


def release(change: Change, job: JobRow) -> None:
    """Queue a job that its group has kept paused. Unlike `resume`, this renews no limit."""
    spec = spec_of(job)
    job.unchecked = job.attempt == 0 and inputs.needs_worker_check(spec)
    _ask_for_estimate(job, spec)
    _move(change, job, "queued")


def is_at_stop(job: JobRow) -> bool:
    stop = job.stop_after_epoch
    return stop is not None and bool(job.losses) and job.losses[-1].epoch >= stop


def start(
    change: Change, job: JobRow, shares: Sequence[attempts.Share], lender: str | None = None
) -> None:
    """Begin a queued job's next attempt on devices that are free, on one worker or several."""
    spec = memory.fitted(change, job, spec_of(job), shares)
    _set_spec(job, attempts.begin(change, job, spec, shares, lender))
    _move(change, job, "running")


def finish(change: Change, assignment: AssignmentRow, exited: Exited) -> None:
    """End one worker's part in an attempt, and the attempt with the last of them."""
    job = find(change, assignment.job_id)
    cause = attempts.end_part(change, job, assignment, exited)
    if cause is None:
        return
    if job.most_ranks > 1:
        checkpoints.drop_unfinished(change, job, warn=cause.error is None)
    error = cause.error or JobError(
        code="training_error" if cause.outcome == "failed" else cause.outcome,
        message="The worker gave no cause. See the job's logs.",
    )
    spec = spec_of(job)
    match cause.outcome:
        case "succeeded":
            attempts.close(change, job, "succeeded")
            _move(change, job, "succeeded", cause.reason)
        case "failed" if error.code == "out_of_memory":  # As the model was set up.
            decided = recovery.after_out_of_memory(change, job, spec, error, in_training=False)
            is_retried = isinstance(decided, Retry)
            attempts.close(change, job, "out_of_memory" if is_retried else "failed", error)
            _go_on(change, job, decided)
        case "failed":
            attempts.close(change, job, "failed", error)
            _move(change, job, "failed", error=error)
        case "stopped" if is_at_stop(job) and job.desired != "cancelled":
            attempts.close(change, job, "paused")
            reason = f"After epoch {job.stop_after_epoch}, it goes on if it is among the best."
            _move(change, job, "paused", reason)
        case "stopped" if job.desired == "queued":
            attempts.close(change, job, "preempted")
            _go_on(change, job, Retry(spec, f"Attempt {job.attempt} made way for another job."))
        case "stopped":
            attempts.close(change, job, _wish(job) or "worker_stopped")
            _go_on(change, job, Retry(spec, f"Attempt {job.attempt} was stopped by its worker."))
        case "crashed":
            attempts.close(
                change, job, "worker_lost" if attempts.is_loss(cause) else "crashed", error
            )
            _go_on(change, job, recovery.after_crash(job, spec, error))
        case "out_of_memory":
            attempts.close(change, job, "out_of_memory", error)
            decided = recovery.after_out_of_memory(change, job, spec, error, in_training=True)
            _go_on(change, job, decided)
        case "out_of_disk" | "machine_fault" | "declined":
            had_begun = cause.outcome != "declined"
            decided = recovery.after_machine_fault(change, job, spec, error, had_begun=had_begun)
            is_retried = isinstance(decided, Retry)
            attempts.close(change, job, cause.outcome if is_retried else "failed", error)
            _go_on(change, job, decided)


def lose(change: Change, assignment: AssignmentRow, cause: str) -> None:
    """End the part of a worker that is gone."""
    error = JobError(code="worker_lost", message=cause)
    finish(change, assignment, Exited(outcome="crashed", error=error))


def preempt(change: Change, job_id: str, other_id: str) -> None:
    job = find(change, job_id)
    has_borrowed = attempts.parts(change.session, job.id, job.attempt)[0].lender
    why = "Giving up borrowed devices for" if has_borrowed else "Making way for the urgent"
    _ask_to_stop(change, job, "queued", f"{why} {other_id}: waiting for the worker's checkpoint.")


def fail_waiting(change: Change, job_id: str, error: JobError) -> None:
    """Fail a job, unless it has left the queue or been deleted meanwhile."""
    job = change.session.get(JobRow, job_id)
    if job and job.status == "queued":
        _move(change, job, "failed", error=error)


def take_estimate(change: Change, job_id: str, profile: MemoryProfile | None) -> None:
    """Let a job go on with what was found, or fail it if it can fit nowhere."""
    job = change.session.get(JobRow, job_id)
    if job is None or job.guessed_bytes is None:
        return
    job.guessed_bytes, job.memory_profile, change.replan = None, profile, True
    spec = ResolvedSpec.model_validate(job.spec)
    _set_spec(job, spec)
    if profile and (error := memory.refusal(spec, profile, memory.all_workers(change.session))):
        _move(change, job, "failed", error=error)


def end_back_offs(change: Change) -> None:
    due = update(JobRow).where(col(JobRow.retry_at) <= change.now)
    change.session.exec(due.values(retry_at=None, status_reason=None))
    change.replan = True


def cancel(change: Change, job_id: str, reason: str | None = None) -> None:
    job = find(change, job_id)
    if job.status == "running":
        _ask_to_stop(change, job, "cancelled", "Cancelling: waiting for the worker to stop it.")
    elif job.status not in ENDED:
        _move(change, job, "cancelled", reason)


def pause(change: Change, job_id: str) -> None:
    job = find(change, job_id)
    if job.status == "running" and job.desired != "cancelled":
        _ask_to_stop(change, job, "paused", "Pausing: waiting for the worker's checkpoint.")
    elif job.status == "queued":
        _move(change, job, "paused")


def resume(change: Change, job_id: str, request: ResumeRequest) -> None:
    job = find(change, job_id)
    spec = spec_of(job)
    revised = revise(spec, request)
    asked = request.model_dump(mode="json")
    if job.status not in AT_REST:
        # A repeat can differ from the spec that it made, once `all` has become a number.
        is_change = revised != spec and asked != dict.fromkeys(asked) | (job.last_resume or {})
        if job.desired == "cancelled" or (is_change and job.desired == "paused"):
            detail = (
                f"The job is still stopping. Wait with GET /v1/jobs/{job.id}?wait=60 until it is "
                f"{job.desired}, and then resume it."
            )
            raise Rejection(409, "job_active", detail)
        if is_change:
            detail = f"The job is {job.status}. Pause it, and then resume it with these changes."
            raise Rejection(409, "job_active", detail)
        if job.desired == "paused":
            job.desired, job.status_reason = "running", None
        return
    if _is_longer(job, spec, revised):
        length = {"epochs": _known_epochs(revised), "steps": None}
        job.progress = job.progress.model_copy(update=length)
    elif job.status == "succeeded":
        return
    inputs.require_present(change.session, revised)
    job.may_shrink &= revised.parallel == spec.parallel
    _ask_for_estimate(job, revised)
    job.last_resume = asked
    job.faults = job.faults_since_checkpoint = 0
    job.seconds_used = 0
    _move(change, job, "queued")


def delete(change: Change, job_id: str) -> None:
    job = find(change, job_id)
    if job.status not in ENDED:
        detail = f"The job is {job.status}. End it first with POST /v1/jobs/{job.id}/cancel."
        raise Rejection(409, "job_active", detail)
    served = select(VersionRow).where(VersionRow.job_id == job.id)
    if version := change.session.exec(served).first():
        detail = (
            f"{job.id} is version {version.version} of the endpoint {version.endpoint}. Delete "
            "that endpoint first."
        )
        raise Rejection(409, "in_use", detail)
    change.obsolete_files += results.file_ids(change.session, job.id)
    change.session.delete(job)
    _wake_readers(change, job)
    change.log_lines.append(f"{job.id} is deleted")


def find(change: Change, job_id: str) -> JobRow:
    job = change.session.get(JobRow, job_id)
    if job is None:
        raise no_such("job", job_id)
    return job


def spec_of(job: JobRow) -> AnyResolved:
    return ANY_RESOLVED.validate_python(job.spec)


def _move(
    change: Change,
    job: JobRow,
    status: JobStatus,
    reason: str | None = None,
    error: JobError | None = None,
) -> None:
    """The one place that sets a status. Its UPDATE is conditional on the old one: see `JobRow`."""
    if gain := (status == "queued") - (job.status == "queued"):
        change.queued_jobs += gain
        change.moves.append(Move(job.owner, job.niceness, job.id, joins=gain > 0))
    change.replan = True
    job.status, job.desired, job.status_reason = status, "running", reason
    job.error = error if status == "failed" else None
    job.finished_at = change.now if status in ENDED else None
    job.retry_at = None
    job.reserving = False
    job.unchecked &= status == "queued"
    if status != "queued":
        job.guessed_bytes = None
    elif job.guessed_bytes:
        change.woken.add(ESTIMATES)
    if job.progress.eta_seconds is not None:
        job.progress = job.progress.model_copy(update={"eta_seconds": None})
    if status in AT_REST:
        results.warn_of_outdated_weights(change, job)
    events.emit(
        change, job, "status", StatusChange(status=status, status_reason=reason, error=error)
    )
    _wake_readers(change, job)
    change.log_lines.append(f"{job.id} is {status}" + (f" ({error.code!r})" if error else ""))


def _wake_readers(change: Change, job: JobRow) -> None:
    change.woken |= {("status", job.id), ("events", job.id), ("logs", job.id)}


def _ask_to_stop(change: Change, job: JobRow, wish: JobStatus, reason: str) -> None:
    job.desired, job.status_reason = wish, reason
    change.replan = True
    attempts.wake_workers(change, attempts.parts(change.session, job.id, job.attempt))


def _wish(job: JobRow) -> JobStatus | None:
    return job.desired if job.desired in AT_REST else None


def _go_on(change: Change, job: JobRow, decided: Retry | Failure) -> None:
    """After an attempt that did not get to the end. A wish to stop outranks a retry."""
    _set_spec(job, decided.spec)  # Its lane changes if it may now shrink.
    if isinstance(decided, Failure):
        _move(change, job, "failed", decided.reason, decided.error)
    elif wish := _wish(job):
        _move(change, job, wish)
    else:
        _move(change, job, "queued", decided.reason, decided.error)
        if decided.delay_seconds:
            job.retry_at = change.now + timedelta(seconds=decided.delay_seconds)
        if decided.avoid:
            job.lane = lane_of(job, decided.spec, avoid=decided.avoid)


def _ask_for_estimate(job: JobRow, spec: AnyResolved) -> None:
    """For a job that is about to be queued after a rest."""
    is_new = job.attempt == 0 and job.memory_profile is None
    job.guessed_bytes = guess(spec) if is_new else None
    job.too_small_bytes = None
    _set_spec(job, spec)


def _is_longer(job: JobRow, spec: AnyResolved, revised: AnyResolved) -> bool:
    """Refuses to raise one bound of a job that has run into the other."""
    if not (isinstance(spec, ResolvedSpec) and isinstance(revised, ResolvedSpec)):
        return False
    more_epochs, more_steps = revised.epochs > spec.epochs, revised.max_steps != spec.max_steps
    if job.status == "succeeded" and spec.max_steps and more_epochs != more_steps:
        step = job.progress.step
        if more_epochs and step >= spec.max_steps:
            detail = f"The job ended at its max_steps, {step:,}. Give a higher `max_steps` too."
            raise Refusal("epochs", detail)
        if more_steps and step == job.progress.steps and step < spec.max_steps:
            detail = f"The job ended with its last epoch, at step {step:,}. Give more `epochs` too."
            raise Refusal("max_steps", detail)
    return more_epochs or more_steps


def _known_epochs(spec: AnyResolved) -> int:
    """0 where only a worker can tell: how many epochs `max_steps` take depends on the data."""
    return spec.epochs if isinstance(spec, ResolvedSpec) and not spec.max_steps else 0


def _set_spec(job: JobRow, spec: AnyResolved) -> None:
    job.spec = spec.model_dump(mode="json")
    job.lane = lane_of(job, spec)
