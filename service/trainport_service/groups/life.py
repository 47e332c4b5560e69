"""The life of a comparison or a sweep.

All its jobs are made at once, paused. From then on it only queues and cancels them, and does so
in the very transaction in which one of them changes. So there is no moment at which the service
could die and lose a trial, or run one twice.
"""

from collections import defaultdict
from collections.abc import Sequence

from sqlmodel import Session, col, func, select, update

from trainport.resources import AT_REST, ENDED, Epoch, JobStatus
from trainport_service import queue
from trainport_service.database.change import Change
from trainport_service.database.ids import id_after
from trainport_service.errors import Rejection, key_reused, no_such
from trainport_service.groups import comparing, scoring
from trainport_service.groups.promotion import ACTIVE, Standing, next_turns
from trainport_service.groups.proposals import Proposal
from trainport_service.signals import WORKERS
from trainport_service.tables import GroupRow, JobRow, MemberRow
from trainport_service.tables.groups import ComparisonPlan, GroupKind, SweepPlan

PREFIXES: dict[GroupKind, str] = {"comparison": "cmp", "sweep": "swp"}

_UNSTARTED = select(GroupRow.id).where(GroupRow.kind == "comparison", GroupRow.status == "queued")


def create(
    change: Change,
    kind: GroupKind,
    owner: str,
    proposal: Proposal,
    key: str | None,
    request_sha256: str,
    *,
    by_admin: bool,
) -> str:
    session, plan = change.session, proposal.plan
    if key is not None and (earlier := created_before(session, kind, owner, key, request_sha256)):
        return earlier
    newest = session.exec(select(func.max(GroupRow.id)).where(GroupRow.kind == kind)).one()
    group = GroupRow(
        id=id_after(change, newest, PREFIXES[kind]),
        kind=kind,
        owner=owner,
        idempotency_key=key,
        request_sha256=request_sha256,
        job=proposal.job.model_dump(mode="json", exclude_unset=True),
        plan=plan,
        created_at=change.now,
    )
    session.add(group)
    for number, each in enumerate(proposal.members, 1):
        spec, warnings = each.checked.spec, each.checked.warnings
        stop = scoring.next_stop(plan, 0, spec.epochs) if isinstance(plan, SweepPlan) else None
        seat = queue.Seat(group.id, alone=kind == "comparison", stop_after_epoch=stop)
        job_id = queue.submit(
            change, owner, each.submitted, spec, None, warnings, by_admin=by_admin, seat=seat
        )
        session.add(
            MemberRow(
                group_id=group.id,
                job_id=job_id,
                number=number,
                setting=each.setting,
                epochs_in_full=spec.epochs,
            )
        )
        session.flush()  # So that the next id is higher, and the jobs start in order.
    change.log_lines.append(f"{group.id} is queued")
    return group.id


def advance(change: Change) -> None:
    """Let the groups answer to what a change did to their jobs, or to the workers."""
    moved: defaultdict[str, dict[str, JobRow]] = defaultdict(dict)
    for event in change.events:
        if (group_id := event.job.group_id) is None:
            continue
        if event.type == "status":
            moved[group_id][event.job.id] = event.job
        elif isinstance(event.data, Epoch):
            group = _live(change, group_id)
            if group and isinstance(group.plan, SweepPlan):
                member = change.session.get_one(MemberRow, (group_id, event.job.id))
                scoring.count(member, group.plan, event.job, [event.data])
    stirred = change.session.exec(_UNSTARTED).all() if WORKERS in change.woken else []
    for group_id in sorted({*moved, *stirred}):
        if group := _live(change, group_id):
            members = _members(change.session, group_id)
            for member in members:
                if job := moved[group_id].get(member.job_id):
                    _follow(change, group, member, job)
            _steer(change, group, members)


def note_starts(change: Change) -> None:
    """After the scheduler has had its turn."""
    for event in change.events:
        job = event.job
        is_start = event.type == "status" and job.status == "running"
        if is_start and job.group_id and (group := _live(change, job.group_id)):
            change.session.get_one(MemberRow, (group.id, job.id)).status = "running"
            _move(change, group, "running")


def cancel(change: Change, kind: GroupKind, group_id: str) -> None:
    group = find(change.session, kind, group_id)
    if group.status not in ENDED:
        group.cancelling = True
        _steer(change, group, _members(change.session, group_id))


def delete(change: Change, kind: GroupKind, group_id: str) -> None:
    group = find(change.session, kind, group_id)
    if group.status not in ENDED:
        detail = f"It is {group.status}. End it first with POST /v1/{kind}s/{group.id}/cancel."
        raise Rejection(409, f"{kind}_active", detail)
    for job in change.session.exec(select(JobRow).where(JobRow.group_id == group_id)).all():
        if job.status not in ENDED:
            detail = f"Its job {job.id} has been resumed, and is {job.status}. Cancel that first."
            raise Rejection(409, "job_active", detail)
        queue.delete(change, job.id)
    change.session.delete(group)
    change.log_lines.append(f"{group.id} is deleted")


def find(session: Session, kind: GroupKind, group_id: str) -> GroupRow:
    group = session.get(GroupRow, group_id)
    if group is None or group.kind != kind:
        raise no_such(kind, group_id)
    return group


def created_before(
    session: Session, kind: GroupKind, owner: str, key: str, request_sha256: str
) -> str | None:
    same = GroupRow.owner == owner, GroupRow.kind == kind, GroupRow.idempotency_key == key
    earlier = session.exec(select(GroupRow).where(*same)).first()
    if earlier and earlier.request_sha256 != request_sha256:
        raise key_reused(earlier.id)
    return earlier.id if earlier else None


def _live(change: Change, group_id: str) -> GroupRow | None:
    group = change.session.get(GroupRow, group_id)
    return group if group and group.status not in ENDED else None


def _members(session: Session, group_id: str) -> Sequence[MemberRow]:
    query = select(MemberRow).where(MemberRow.group_id == group_id)
    return session.exec(query.order_by(col(MemberRow.number))).all()


def _follow(change: Change, group: GroupRow, member: MemberRow, job: JobRow) -> None:
    """Bring a member up to date with its job, whoever has moved that."""
    if (member.status, job.status) in (("waiting", "paused"), ("halved", "cancelled")):
        return
    member.status = job.status
    member.status_reason = job.error.message if job.error else job.status_reason
    if isinstance(group.plan, ComparisonPlan):
        comparing.take_result(change, member, job)
    elif job.status in AT_REST:
        scoring.recount(change.session, member, group.plan, job)
        if job.status == "paused" and queue.is_at_stop(job):
            member.status = "waiting"
        job.stop_after_epoch = scoring.next_stop(group.plan, member.epochs, job.spec["epochs"])


def _steer(change: Change, group: GroupRow, members: Sequence[MemberRow]) -> None:
    plan = group.plan
    if isinstance(plan, ComparisonPlan):
        comparing.update_figures(members)
    if group.cancelling:
        _wind_up(change, group, members)
        return
    has_begun = group.status == "running" or any(
        change.session.exec(
            select(JobRow.id).where(JobRow.group_id == group.id, JobRow.attempt > 0).limit(1)
        )
    )
    if isinstance(plan, SweepPlan):
        standings = [scoring.standing(member, plan) for member in members]
        turns = next_turns(standings, plan.max_parallel, plan.halving.factor if plan.halving else 1)
    elif not has_begun and (obstacle := comparing.line_up(change, group, plan, members)):
        _move(change, group, "queued", obstacle)
        return
    else:
        turns = next_turns([Standing(member.number, member.status) for member in members], 1)
    for number in turns:
        member = members[number - 1]
        queue.release(change, queue.find(change, member.job_id))
        member.status, member.status_reason = "queued", None
    if any(member.status in ACTIVE for member in members):
        _move(change, group, "running" if has_begun else "queued")
    elif held := next((member for member in members if member.status == "paused"), None):
        _move(change, group, "paused", f"{held.job_id} was paused by hand. Resume or cancel it.")
    else:
        _conclude(change, group, members)


def _wind_up(change: Change, group: GroupRow, members: Sequence[MemberRow]) -> None:
    for member in members:
        if member.status not in ENDED:
            queue.cancel(change, member.job_id, f"{group.id} was cancelled.")
            job = queue.find(change, member.job_id)
            member.status, member.status_reason = job.status, job.status_reason
    if all(member.status in ENDED for member in members):
        _move(change, group, "cancelled")
    else:
        _move(change, group, "running", "Cancelling: waiting for the workers to stop its jobs.")


def _conclude(change: Change, group: GroupRow, members: Sequence[MemberRow]) -> None:
    plan = group.plan
    if isinstance(plan, ComparisonPlan):
        lack = comparing.conclude(group, plan, members)
    else:
        is_crowned = scoring.best(members, plan.metric) is not None
        lack = None if is_crowned else f"No trial succeeded with a value of {plan.metric}."
        for member in members:
            if member.status == "waiting":
                reason = (
                    f"Others of {group.id} had a better {plan.metric} by epoch {member.epochs}."
                )
                queue.cancel(change, member.job_id, reason)
                member.status, member.status_reason = "halved", reason
    if lack is None:
        _move(change, group, "succeeded")
    elif failed := next((member for member in members if member.status == "failed"), None):
        _move(change, group, "failed", f"{lack} {failed.job_id} failed: {failed.status_reason}")
    else:
        _move(change, group, "failed", lack)


def _move(change: Change, group: GroupRow, status: JobStatus, reason: str | None = None) -> None:
    if status != group.status:
        change.woken.add(("status", group.id))
        change.log_lines.append(f"{group.id} is {status}")
    group.status, group.status_reason = status, reason
    if status in ENDED:
        group.finished_at = change.now
        # Whoever resumes one of its jobs wants it to go on to its end, as any job does.
        own = update(JobRow).where(col(JobRow.group_id) == group.id)
        change.session.exec(own.values(stop_after_epoch=None, alone=False))
