"""Turns a group's rows into the resources that users see."""

from collections.abc import Sequence
from typing import Any, get_args

from sqlalchemy import Row
from sqlalchemy import select as select_columns
from sqlmodel import Session, col, select

from trainport.groups import Comparison, Sweep, SweepMetric, SweepSummary, Trial, Variant
from trainport.kinds import METRICS
from trainport.resources import ENDED, JobStatus, Page
from trainport_service.database.pages import page
from trainport_service.groups import life, report, scoring
from trainport_service.scheduling.dispatch import Outlook
from trainport_service.tables import GroupRow, JobRow, MemberRow
from trainport_service.tables.groups import GroupKind, SweepPlan

# Without the measurement, which has a loss for every epoch.
_SHOWN = [getattr(MemberRow, name) for name in MemberRow.model_fields if name != "measurement"]
_MEMBERS = (
    select_columns(*_SHOWN, col(JobRow.lane), col(JobRow.retry_at))
    .add_columns(col(JobRow.status_reason).label("job_reason"), col(JobRow.finished_at))
    .outerjoin(JobRow, col(JobRow.id) == MemberRow.job_id)
    .order_by(col(MemberRow.number))
)


def group(session: Session, outlook: Outlook, kind: GroupKind, group_id: str) -> Comparison | Sweep:
    return _describe(session, outlook, life.find(session, kind, group_id))


def groups(
    session: Session,
    outlook: Outlook,
    kind: GroupKind,
    *,
    status: JobStatus | None,
    owner: str | None,
    after: str | None,
    limit: int,
) -> Page[Any]:
    wanted = [(GroupRow.kind, kind), (GroupRow.status, status), (GroupRow.owner, owner)]
    query = select(GroupRow).where(*(col(c) == value for c, value in wanted if value is not None))
    if after is not None:
        query = query.where(col(GroupRow.id) < after)
    rows = session.exec(query.order_by(col(GroupRow.id).desc()).limit(limit + 1))
    shown = (_describe(session, outlook, row) for row in rows.all())
    return page([SweepSummary(**dict(s)) if isinstance(s, Sweep) else s for s in shown], limit)


def _describe(session: Session, outlook: Outlook, group: GroupRow) -> Comparison | Sweep:
    rows = session.connection().execute(_MEMBERS.where(col(MemberRow.group_id) == group.id)).all()
    members = [_member(session, outlook, group, row) for row in rows]
    fields = {name: getattr(group, name) for name in GroupRow.model_fields}
    fields["name"] = group.job.get("name")
    statuses = [member["status"] for member in members]
    if not group.status_reason and "queued" in statuses and "running" not in statuses:
        fields["status_reason"] = members[statuses.index("queued")]["status_reason"]
    if isinstance(group.plan, SweepPlan):
        return _sweep(fields, group.plan, members, rows)
    results = [
        Variant(
            parallel=each["setting"],
            label=report.label_of(each["setting"]),
            **each["figures"],
            **each,
        )
        for each in members
    ]
    return Comparison(results=results, **fields)


def _member(session: Session, outlook: Outlook, group: GroupRow, row: Row[Any]) -> dict[str, Any]:
    fields = row._asdict()
    if row.lane is None:
        return fields | {"job_id": None}
    if group.finished_at and (row.finished_at is None or row.finished_at > group.finished_at):
        fields |= _resumed(session, group, row)
    if fields["status"] == "queued" and row.retry_at is None:
        fields["status_reason"] = outlook.reason(row.job_id, row.lane)
    elif fields["status"] in ("queued", "running"):
        fields["status_reason"] = row.job_reason
    return fields


def _resumed(session: Session, group: GroupRow, row: Row[Any]) -> dict[str, Any]:
    """How a member stands whose job has gone on since its group ended, and stopped following it."""
    job = session.get_one(JobRow, row.job_id)
    reason = job.error.message if job.error else job.status_reason
    fields = {"status": job.status, "status_reason": reason}
    if not isinstance(group.plan, SweepPlan):
        return fields
    score = MemberRow(group_id=group.id, job_id=job.id, number=row.number, epochs_in_full=0)
    scoring.recount(session, score, group.plan, job)
    return fields | score.model_dump(include={"epochs", "epochs_in_full", "value", "best_epoch"})


def _sweep(
    fields: dict[str, Any],
    plan: SweepPlan,
    members: Sequence[dict[str, Any]],
    stored: Sequence[Any],
) -> Sweep:
    trials = [Trial(parameters=member["setting"], **member) for member in members]
    # By the stored rows, so that resuming a trial does not change what an ended sweep found.
    best = scoring.best(stored, plan.metric)
    shown = plan.metric if plan.metric in get_args(SweepMetric) else "val_loss"
    return Sweep(
        **fields,
        **vars(plan) | {"metric": shown},
        ranked_by=plan.metric,
        goal=METRICS[plan.metric],
        trial_count=len(trials),
        trials_ended=sum(trial.status in {*ENDED, "halved"} for trial in trials),
        epochs_trained=sum(trial.epochs for trial in trials),
        epochs_in_full=sum(member["epochs_in_full"] for member in members),
        best=best and trials[best.number - 1],
        trials=trials,
    )
