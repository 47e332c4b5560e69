"""An attempt and its parts, one for each worker: how they begin, and which end tells the cause."""

import secrets
from collections.abc import Sequence
from typing import Literal

from sqlalchemy import bindparam
from sqlmodel import Session, col, select

from trainport.defaults import place, strategy_on
from trainport.kinds import STRATEGIES
from trainport.protocol import Exited
from trainport.resources import JobError, PlacedWorker, Placement
from trainport.script_spec import AnyResolved
from trainport_service.database.change import Change
from trainport_service.jobs import script_files
from trainport_service.tables import AssignmentRow, AttemptRow, JobRow, WorkerRow

Share = tuple[WorkerRow, list[int]]

_PARTS = (
    select(AssignmentRow)
    .where(AssignmentRow.job_id == bindparam("job"), AssignmentRow.attempt == bindparam("number"))
    .order_by(col(AssignmentRow.node))
)


def begin(
    change: Change, job: JobRow, spec: AnyResolved, shares: Sequence[Share], lender: str | None
) -> AnyResolved:
    """Returns the spec with all filled in that depends on the hardware."""
    count = sum(len(devices) for _, devices in shares)
    kind = shares[0][0].offer.accelerator
    has_bf16 = all(worker.offer.has_bf16 for worker, _ in shares)
    spec = place(spec, devices=count, accelerator=kind, has_bf16=has_bf16)
    strategy = strategy_on(spec.parallel, count)
    backend: Literal["nccl", "gloo"] = "nccl" if kind == "cuda" else "gloo"
    sharded = STRATEGIES[strategy].shards
    placement = Placement(
        # Released clients know only three strategies.
        strategy="ddp" if sharded else strategy,
        sharded=sharded,
        backend=backend if STRATEGIES[strategy].rank_per_device else None,
        world_size=count,
        workers=[
            PlacedWorker(id=worker.id, name=worker.name, devices=[f"{kind}:{i}" for i in devices])
            for worker, devices in shares
        ],
    )
    job.attempt += 1
    job.may_shrink &= (count, len(shares)) != (spec.parallel.devices, spec.parallel.nodes)
    job.most_ranks = max(job.most_ranks, STRATEGIES[strategy].ranks(count))
    job.started_at = job.started_at or change.now
    attempt = AttemptRow(
        job_id=job.id, number=job.attempt, placement=placement, started_at=change.now
    )
    assignments = [
        AssignmentRow(
            id=f"asg_{secrets.token_hex(10)}",
            job_id=job.id,
            attempt=job.attempt,
            node=node,
            worker_id=worker.id,
            devices=devices,
            lender=lender,
        )
        for node, (worker, devices) in enumerate(shares)
    ]
    change.session.add_all([attempt, *assignments])
    wake_workers(change, assignments)
    return spec


def release_devices(change: Change, job: JobRow, part: AssignmentRow) -> None:
    """A job that is timed keeps them, so that its workers stay idle until its end."""
    if not job.alone:
        part.released_at, change.replan = change.now, True


def end_part(change: Change, job: JobRow, part: AssignmentRow, exited: Exited) -> Exited | None:
    """Free its devices. If it is the last, returns the end that speaks for the attempt."""
    part.finished_at, part.ending = change.now, exited
    change.replan = True
    if "script" in job.spec:
        script_files.drop_arrivals(change, part)
    all_parts = parts(change.session, job.id, part.attempt)
    if still_open := [each for each in all_parts if not each.finished_at]:
        wake_workers(change, still_open)
        if exited.outcome != "succeeded" and not job.status_reason:
            job.status_reason = "Ending: waiting for all its workers to stop it."
        return None
    return min(all_parts, key=_remoteness).ending


def close(change: Change, job: JobRow, reason: str, error: JobError | None = None) -> None:
    attempt = change.session.get_one(AttemptRow, (job.id, job.attempt))
    attempt.finished_at, attempt.end_reason, attempt.error = change.now, reason, error
    job.seconds_used += max(0, (change.now - attempt.started_at).total_seconds())
    job.may_shrink |= reason in ("worker_lost", "worker_stopped", "machine_fault", "declined")


def is_loss(exited: Exited) -> bool:
    return exited.error is not None and exited.error.code == "worker_lost"


def parts(session: Session, job_id: str, attempt: int) -> Sequence[AssignmentRow]:
    return session.exec(_PARTS, params={"job": job_id, "number": attempt}).all()


def wake_workers(change: Change, assignments: Sequence[AssignmentRow]) -> None:
    change.woken |= {("worker", each.worker_id) for each in assignments}


def _remoteness(part: AssignmentRow) -> tuple[int, int]:
    """Least for the part whose end is most likely the cause of the others'."""
    ending = part.ending
    assert ending
    # A worker that is cut off looks like one of these to its peers, until its lease runs out.
    is_symptom = ending.error is not None and ending.error.code in ("stalled", "unreachable")
    is_own = not ending.peer_lost
    explanations = [
        # The worker has confirmed these, and its peers may have failed of them in any way.
        ending.outcome in ("machine_fault", "out_of_disk"),
        ending.outcome == "declined",
        is_own and ending.outcome in ("failed", "out_of_memory") and not is_symptom,
        # Only rank 0 can tell whether training came to its end, and it holds the results.
        ending.outcome == "succeeded" and part.node == 0,
        is_loss(ending),
        is_own and ending.error is not None,
        is_own and ending.outcome == "stopped",
        is_symptom,
        ending.error is not None,
        ending.outcome == "stopped",
        True,
    ]
    return explanations.index(True), part.node
