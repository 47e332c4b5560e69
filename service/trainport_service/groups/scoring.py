"""What only a sweep does: it keeps each trial's best value of the metric, and ranks by it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from sqlmodel import Session, col, select

from trainport.groups import Trial
from trainport.kinds import Metric, as_cost
from trainport.resources import Epoch, StepPoint
from trainport_service.groups.promotion import Standing
from trainport_service.jobs import steps
from trainport_service.tables import EpochRow, JobRow, MemberRow
from trainport_service.tables.groups import SweepPlan

Scored = TypeVar("Scored", MemberRow, Trial)


def count(
    member: MemberRow,
    plan: SweepPlan,
    job: JobRow,
    epochs: Iterable[Epoch],
    validations: Iterable[StepPoint] = (),
) -> None:
    """Take in further epochs, in order, each with those of the validations that lie inside it."""
    if job.spec.get("max_steps") and job.progress.epochs:
        member.epochs_in_full = job.progress.epochs
    inside: defaultdict[int, list[float | None]] = defaultdict(list)
    for point in validations:
        # Not its `loss`, which is of a few batches only.
        inside[point.epoch].append(({"val_loss": point.val_loss} | point.metrics).get(plan.metric))
    for epoch in epochs:
        member.epochs = epoch.epoch
        for value in (*inside[epoch.epoch], epoch.value_of(plan.metric)):
            # Without validation a job keeps only its last weights, so a better past is no use.
            if value is not None and (
                member.value is None
                or epoch.val_loss is None
                or as_cost(plan.metric, value) < as_cost(plan.metric, member.value)
            ):
                member.value, member.best_epoch = value, epoch.epoch
        if epoch.epoch in plan.rungs:
            member.rung_values = [
                *member.rung_values[: plan.rungs.index(epoch.epoch)],
                member.value,
            ]


def recount(session: Session, member: MemberRow, plan: SweepPlan, job: JobRow) -> None:
    """Count afresh, since an attempt that was lost may have had epochs that no longer count."""
    member.epochs, member.epochs_in_full = 0, job.spec["epochs"]
    member.value, member.best_epoch, member.rung_values = None, None, []
    inside = steps.validations(session, job.id) if job.spec.get("validate_every_steps") else []
    stored = select(col(EpochRow.record)).where(EpochRow.job_id == job.id)
    count(member, plan, job, session.exec(stored.order_by(col(EpochRow.epoch))), inside)


def next_stop(plan: SweepPlan, epochs_done: int, epochs: int) -> int | None:
    return next((rung for rung in plan.rungs if epochs_done < rung < epochs), None)


def standing(member: MemberRow, plan: SweepPlan) -> Standing:
    costs = [value and as_cost(plan.metric, value) for value in member.rung_values]
    return Standing(member.number, member.status, costs)


def best(trials: Sequence[Scored], metric: Metric) -> Scored | None:
    """Only of those that succeeded: any other has diverged, or still might."""
    finished = [
        trial for trial in trials if trial.status == "succeeded" and trial.value is not None
    ]
    return min(finished, key=lambda trial: as_cost(metric, trial.value or 0), default=None)
