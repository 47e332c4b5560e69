"""What only a comparison does: it chooses its workers, times its variants, and reports."""

from collections.abc import Sequence
from dataclasses import replace

from sqlmodel import col, select

from trainport.resources import Epoch
from trainport.spec import MAX_DEVICES, ResolvedSpec
from trainport_service import queue
from trainport_service.database.change import Change
from trainport_service.groups import equal_terms, report
from trainport_service.scheduling import lanes
from trainport_service.scheduling.dispatch import known_workers
from trainport_service.scheduling.quotas import quotas
from trainport_service.tables import EventRow, GroupRow, JobRow, MemberRow
from trainport_service.tables.groups import ComparisonPlan


def line_up(
    change: Change, group: GroupRow, plan: ComparisonPlan, members: Sequence[MemberRow]
) -> str | None:
    """Tie the variants to their workers, or say what that waits for. Until one has started, a
    later call may choose others."""
    session = change.session
    jobs = {
        index: queue.find(change, member.job_id)
        for index, member in enumerate(members)
        if member.status in ("waiting", "queued", "paused")
    }
    if not jobs:
        return None
    any_job = next(iter(jobs.values()))
    spec = ResolvedSpec.model_validate(any_job.spec).model_copy(
        update={"precision": plan.precision}
    )
    wanted = replace(plan, variants=[plan.variants[index] for index in jobs])
    demands = [
        lanes.demand_of(any_job, spec.model_copy(update={"parallel": variant}))
        for variant in wanted.variants
    ]
    session.flush()
    teams = equal_terms.teams(demands, known_workers(session.connection(), change.now)[0])
    if isinstance(teams, str):
        return teams
    cap = quotas(session.connection()).get(group.owner, MAX_DEVICES)
    for index, settled in zip(jobs, equal_terms.settled(spec, wanted, teams, cap), strict=True):
        queue.amend(change, jobs[index], settled)
        members[index].setting = settled.parallel.model_dump()
    return None


def take_result(change: Change, member: MemberRow, job: JobRow) -> None:
    member.setting = job.spec["parallel"]  # It may have been resumed by hand with another.
    member.measurement, member.figures = None, {}
    if job.status != "succeeded":
        return
    stored = select(EventRow.attempt, col(EventRow.data)).where(
        EventRow.job_id == job.id, EventRow.type == "epoch"
    )
    history = [
        (attempt, Epoch.model_validate(data))
        for attempt, data in change.session.exec(stored.order_by(col(EventRow.id)))
    ]
    # Those of this very change are not stored yet.
    history += [
        (event.attempt, event.data)
        for event in change.events
        if event.job is job and isinstance(event.data, Epoch)
    ]
    member.measurement = report.measure(history, job.spec["micro_batch_size"])


def update_figures(members: Sequence[MemberRow]) -> None:
    runs = _runs(members)
    for member in members:
        if run := runs.get(member.number):
            member.figures = report.figures(run, runs[min(runs)])


def conclude(group: GroupRow, plan: ComparisonPlan, members: Sequence[MemberRow]) -> str | None:
    """Make the recommendation, or say why there is none."""
    runs = _runs(members)
    if len(runs) < 2:
        return "Fewer than two variants could be timed."
    missing = [report.label_of(member.setting) for member in members if member.number not in runs]
    group.recommendation = report.recommendation(list(runs.values()), plan.dp_differs, missing)
    return None


def _runs(members: Sequence[MemberRow]) -> dict[int, report.Run]:
    return {
        member.number: report.Run(member.setting, speed, member.measurement)
        for member in members
        if member.measurement and (speed := member.measurement.samples_per_second)
    }
