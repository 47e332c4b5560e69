"""Has a worker trace a job's memory, for a dry run or before the job starts."""

import asyncio
import hashlib
import time

from sqlmodel import Session, col, select

from trainport.memory import MemoryProfile, Setup, estimate
from trainport.memory_guess import guess, rounded
from trainport.resources import JobError
from trainport.script_spec import AnyResolved
from trainport.spec import ResolvedSpec
from trainport_service import queue
from trainport_service.cluster import workers
from trainport_service.database.backends import DatabaseAway
from trainport_service.errors import Rejection
from trainport_service.runtime import Runtime
from trainport_service.scheduler import ESTIMATING
from trainport_service.signals import ESTIMATES, WORKERS, run_unless
from trainport_service.tables import JobRow
from trainport_service.worker_calls.asking import able_workers, ask_about_job, needs_like

WAITING_JOB_SECONDS = 60
_OVERDUE_SECONDS = 300
_AT_ONCE = 4
_REMEMBERED = 1000
# A branch of a repository may move, and so may a folder under the data root.
_FRESH_SECONDS = 600
# With AdamW, and three times as much again for the activations.
_BYTES_PER_PARAMETER = 64
_TRACED = {"model", "dataset", "task", "loss", "init_from", "precision", "deterministic"}
_TRACED |= {"batch_size", "micro_batch_size", "shuffle", "epochs", "max_steps"}


async def profile_of(
    service: Runtime, spec: ResolvedSpec, job_id: str | None, seconds: float
) -> MemoryProfile | JobError | None:
    """None if there is no worker to ask."""
    if spec.runs_code and not service.settings.allow_code:
        return None
    try:
        needs = await needs_like(service, spec, "estimate")
        await able_workers(service, needs)
        known = _fresh(service, spec)
        if known and known.accelerator == needs.accelerator:
            return known
        answer = await ask_about_job(service, spec, job_id, needs, seconds, MemoryProfile)
    except DatabaseAway:
        raise
    except Rejection as rejection:
        is_absent = rejection.code == "no_worker"
        return None if is_absent else JobError(code=rejection.code, message=rejection.detail)
    except OSError as error:  # Or a job would keep its devices idle until the disk is mended.
        return JobError(code="disk_full", message=f"The service's disk failed: {error.strerror}.")
    if isinstance(answer, MemoryProfile):
        profiles = service.calls.profiles
        for key in filter(None, [_key(spec), _repository(spec)]):
            profiles.pop(key, None)
            profiles[key] = time.monotonic(), answer
        for key in list(profiles)[:-_REMEMBERED]:
            del profiles[key]
    return answer


async def profile_in_time(
    service: Runtime, spec: ResolvedSpec, seconds: float
) -> MemoryProfile | JobError | None:
    """One that takes longer goes on, so that the same dry run can have it when it is repeated."""
    overdue, key = service.calls.overdue, _key(spec)
    task = overdue.get(key) or asyncio.create_task(
        profile_of(service, spec, None, _OVERDUE_SECONDS)
    )
    try:
        await asyncio.wait([task], timeout=seconds)
        if task.done():
            return task.result()
        message = f"No worker finished that in {seconds:g} s."
        if key not in overdue and len(overdue) < _AT_ONCE:
            overdue[key] = task
            task.add_done_callback(lambda _: overdue.pop(key))
        message += " One is still at it, so try again." * (key in overdue)
        return JobError(code="timeout", message=message)
    finally:
        if overdue.get(key) is not task and task.cancel():
            await asyncio.wait([task])


def informed_guess(service: Runtime, spec: AnyResolved) -> int | None:
    """As `guess`, with what earlier estimates have shown."""
    if service.calls.profiles and isinstance(spec, ResolvedSpec):
        if known := _fresh(service, spec):
            return rounded(estimate(known, Setup.of(spec, known, devices=1)).peak)
        if earlier := service.calls.profiles.get(_repository(spec)):
            return rounded(_BYTES_PER_PARAMETER * (earlier[1].trained + earlier[1].frozen))
    return guess(spec)


async def estimate_waiting_jobs(service: Runtime) -> None:
    """Runs until the service stops."""
    running: set[str] = set()

    async def estimate_one(job_id: str) -> None:
        await _estimate_while_queued(service, job_id)
        running.remove(job_id)
        service.signals.wake([ESTIMATES])

    with service.signals.watch(ESTIMATES, WORKERS) as watch:
        async with asyncio.TaskGroup() as tasks:
            while True:
                reasons = service.store.outlook.by_job
                holding = {job_id for job_id in reasons if reasons[job_id] == ESTIMATING}
                for job_id in await service.read(_next_unestimated, set(running), holding):
                    running.add(job_id)
                    tasks.create_task(estimate_one(job_id))
                if not await watch.wait():
                    return


def _next_unestimated(session: Session, running: set[str], holding: set[str]) -> list[str]:
    """All that keep devices idle, so that their time runs from now. Of the others, the largest."""
    guessed = col(JobRow.guessed_bytes)
    query = select(JobRow.id).where(guessed.is_not(None), col(JobRow.id).not_in(running))
    found: set[str] = set()
    if due := holding - running:
        found.update(session.exec(query.where(col(JobRow.id).in_(due))))
    if (room := _AT_ONCE - len(running) - len(found)) > 0:
        others = query.where(col(JobRow.id).not_in(found))
        found.update(session.exec(others.order_by(guessed.desc(), col(JobRow.id)).limit(room)))
    if found and not any(row.offer.memory_bytes for row in workers.online(session)):
        return []
    return sorted(found)


async def _estimate_while_queued(service: Runtime, job_id: str) -> None:
    with service.signals.watch(("status", job_id)) as watch:
        spec = await service.read(_unestimated_spec, job_id)
        if spec is None:
            return
        traced = profile_of(service, spec, job_id, WAITING_JOB_SECONDS)
        found = await run_unless(traced, watch.wait())
    if not found.cancelled() and not service.signals.closed:
        # Whatever kept it from being estimated, its ranks will meet and explain.
        profile = found.result()
        known = profile if isinstance(profile, MemoryProfile) else None
        await service.write(queue.take_estimate, job_id, known)


def _unestimated_spec(session: Session, job_id: str) -> ResolvedSpec | None:
    job = session.get(JobRow, job_id)
    return ResolvedSpec.model_validate(job.spec) if job and job.guessed_bytes else None


def _fresh(service: Runtime, spec: ResolvedSpec) -> MemoryProfile | None:
    known = service.calls.profiles.get(_key(spec))
    return known[1] if known and time.monotonic() - known[0] < _FRESH_SECONDS else None


def _key(spec: ResolvedSpec) -> str:
    return hashlib.sha256(spec.model_dump_json(include=_TRACED).encode()).hexdigest()


def _repository(spec: ResolvedSpec) -> str:
    return f"{spec.model.repo}@{spec.model.revision}" if spec.model.repo else ""
