"""Has a worker try a job's code or tokenise its chats, for a dry run or while the job waits."""

import asyncio
import re
from dataclasses import replace

from sqlalchemy import Text, or_, type_coerce
from sqlmodel import Session, col, select, text

from trainport.kinds import TASKS, is_language
from trainport.memory import MemoryProfile
from trainport.memory_choices import report
from trainport.resources import DryRun, FieldError, JobError, JobWarning
from trainport.spec import ResolvedSpec
from trainport_service import events, queue
from trainport_service.cluster import workers
from trainport_service.database.backends import DatabaseAway
from trainport_service.database.change import Change
from trainport_service.errors import Rejection
from trainport_service.jobs import inputs, memory
from trainport_service.runtime import Runtime
from trainport_service.scheduling.lanes import demand_in, need_of
from trainport_service.scheduling.suitability import suitable
from trainport_service.signals import WORKERS, Topic, run_unless
from trainport_service.tables import JobRow
from trainport_service.worker_calls.asking import ask_about_job, needs_like
from trainport_service.worker_calls.estimates import profile_in_time

DRY_RUN_SECONDS = 25  # Less than clients and proxies wait for a reply.
WAITING_JOB_SECONDS = 120
CHECKS: Topic = ("all", "checks")
_AT_ONCE = 4
_FIELDS = {"invalid_model": "model", "user_code": "dataset", "invalid_data": "dataset"}
# A spec is stored as text. A user's own key `task` may fool this, and only mistimes a check.
_TUNES_LANGUAGE = or_(
    *(
        type_coerce(JobRow.spec, Text).contains(f'"task":"{name}"')
        for name, task in TASKS.items()
        if task.is_language
    )
)
_ABOUT_GPUS = re.compile("cuda|nvidia|gpu|triton", re.IGNORECASE)


async def dry_run(service: Runtime, checked: inputs.Checked | inputs.CheckedScript) -> DryRun:
    spec, known = checked.spec, await service.read(memory.all_workers)
    shown = DryRun(spec=spec.model_dump(mode="json"), warnings=list(checked.warnings))
    demand = demand_in(spec)
    if isinstance(spec, ResolvedSpec):
        with service.call_limiter.place():
            found, profile = await _check_and_estimate(service, spec)
        warnings, estimated = [*shown.warnings, *found.warnings], None
        if isinstance(profile, MemoryProfile):
            estimated = report(spec, profile, memory.best_room(spec, profile, known))
            demand = replace(demand, memory=need_of(spec, profile))
        elif profile:
            message = f"Its memory was not estimated. {profile.message}"
            warnings.append(JobWarning(code="memory_not_estimated", message=message))
        update = {"check": found.check, "preview": found.preview, "memory": estimated}
        shown = shown.model_copy(update=update | {"warnings": warnings})
    pools = suitable(demand, known)
    return shown.model_copy(update={"status_reason": pools if isinstance(pools, str) else None})


async def _check_and_estimate(
    service: Runtime, spec: ResolvedSpec
) -> tuple[DryRun, MemoryProfile | JobError | None]:
    tracing = asyncio.create_task(profile_in_time(service, spec, DRY_RUN_SECONDS))
    try:
        found: DryRun | JobError = DryRun(spec={}, warnings=[])
        if inputs.needs_worker_check(spec):
            found = await _check(service, spec, None, DRY_RUN_SECONDS)
        if isinstance(found, JobError):
            errors = [FieldError(field=_FIELDS[found.code], message=found.message)]
            raise Rejection(422, found.code, found.message, errors)
        return found, await tracing
    finally:
        tracing.cancel()
        await asyncio.wait([tracing])


async def check_waiting_jobs(service: Runtime) -> None:
    """Runs until the service stops. The newest go first, as their owners are still looking."""
    running: set[str] = set()
    allows_code = service.settings.allow_code

    async def check_one(job_id: str) -> None:
        await _check_while_queued(service, job_id)
        running.remove(job_id)
        service.signals.wake([CHECKS])

    with service.signals.watch(CHECKS, WORKERS) as watch:
        async with asyncio.TaskGroup() as tasks:
            while True:
                for job_id in await service.read(_next_unchecked, set(running), allows_code):
                    running.add(job_id)
                    tasks.create_task(check_one(job_id))
                if not await watch.wait():
                    return


def _next_unchecked(session: Session, running: set[str], allows_code: bool) -> list[str]:
    offers = [row.offer for row in workers.online(session) if not row.leaving]
    for_code = allows_code and any(offer.allows_code for offer in offers)
    for_language = any("huggingface" in offer.extras for offer in offers)
    if not (for_code or for_language):
        return []
    query = select(JobRow.id).where(text("unchecked"), col(JobRow.id).not_in(running))
    if not (for_code and for_language):
        query = query.where(_TUNES_LANGUAGE if for_language else ~_TUNES_LANGUAGE)
    return list(session.exec(query.order_by(col(JobRow.id).desc()).limit(_AT_ONCE - len(running))))


async def _check_while_queued(service: Runtime, job_id: str) -> None:
    with service.signals.watch(("status", job_id)) as watch:
        spec = await service.read(_unchecked_spec, job_id)
        if spec is None:
            return
        check = await run_unless(_check(service, spec, job_id, WAITING_JOB_SECONDS), watch.wait())
    if not check.cancelled() and not service.signals.closed:
        await service.write(_record, job_id, check.result())


def _unchecked_spec(session: Session, job_id: str) -> ResolvedSpec | None:
    job = session.get(JobRow, job_id)
    return ResolvedSpec.model_validate(job.spec) if job and job.unchecked else None


def _record(change: Change, job_id: str, found: DryRun | JobError) -> None:
    job = change.session.get(JobRow, job_id)
    if job is None or not job.unchecked:
        return
    job.unchecked = False
    if isinstance(found, JobError):
        queue.fail_waiting(change, job_id, found)
        return
    job.check = found.check
    for warning in found.warnings:
        events.warn(change, job, warning)


async def _check(
    service: Runtime, spec: ResolvedSpec, job_id: str | None, seconds: float
) -> DryRun | JobError:
    """An error only if the job itself is at fault. Any other trouble leaves a warning."""
    try:
        needs = await needs_like(service, spec, "check")
        answer = await ask_about_job(service, spec, job_id, needs, seconds, DryRun)
    except DatabaseAway:
        raise
    except Rejection as rejection:
        return _not_checked(spec, rejection.detail)
    if isinstance(answer, DryRun):
        return answer
    # A worker call sees no GPU, and the job will.
    may_lack_gpu = needs.accelerator == "cuda" and _ABOUT_GPUS.search(answer.message)
    blames_job = answer.code in _FIELDS and (
        answer.code != "invalid_data" or is_language(spec.task)
    )
    if blames_job and not may_lack_gpu:
        return answer.model_copy(update={"rank": None})
    return _not_checked(spec, f"On a CPU, with capped memory: {answer.message}")


def _not_checked(spec: ResolvedSpec, cause: str) -> DryRun:
    if not spec.runs_code:
        message = (
            "The rows were not checked against the model's tokenizer and template, and will be "
            f"when the job starts. {cause}"
        )
        return DryRun(spec={}, warnings=[JobWarning(code="data_not_checked", message=message)])
    message = f"The code was not checked, and will be when the job starts. {cause}"
    return DryRun(spec={}, warnings=[JobWarning(code="code_not_checked", message=message)])
