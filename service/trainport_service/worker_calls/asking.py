"""Posts a worker call and waits for a worker's answer."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar

from trainport.extras import how_to_get
from trainport.protocol import JobInputs, StoredFile, WorkerCall, WorkerOffer
from trainport.resources import JobError, Resource
from trainport.spec import ResolvedSpec
from trainport_service.cluster import workers
from trainport_service.errors import Rejection
from trainport_service.jobs import inputs
from trainport_service.runtime import Runtime
from trainport_service.signals import CALLS, WORKERS
from trainport_service.storage import Upload
from trainport_service.worker_calls.pending import Needs, PendingCall, boot_of

Answer = TypeVar("Answer", bound=Resource)


async def ask(service: Runtime, pending: PendingCall, seconds: float) -> Upload | JobError:
    """The caller must record or remove a result. If its worker is lost, it goes to another."""
    try:
        return await _await_answer(service, pending, seconds)
    except BaseException:
        if isinstance(pending.answer, Upload):
            service.store.storage.remove([pending.answer.file_id])
        raise


async def needs_like(
    service: Runtime, spec: ResolvedSpec, kind: Literal["check", "estimate"]
) -> Needs:
    """A worker like those that will run the job, since others may lack its packages and files."""
    extras = frozenset(filter(None, [spec.model.extra]))
    needs = Needs(kind, extras, code=spec.runs_code, workers=frozenset(spec.parallel.workers or ()))
    if spec.parallel.accelerator != "auto":
        return replace(needs, accelerator=spec.parallel.accelerator)
    has_gpu = any(offer.accelerator == "cuda" for offer in await able_workers(service, needs))
    return replace(needs, accelerator="cuda" if has_gpu else "cpu")


async def ask_about_job(
    service: Runtime,
    spec: ResolvedSpec,
    job_id: str | None,
    needs: Needs,
    seconds: float,
    shape: type[Answer],
    weights: Upload | None = None,
) -> Answer | JobError:
    """For the calls that take a job and its inputs. `job_id` is None for a dry run."""
    storage = service.store.storage
    located = await service.read(inputs.locate, job_id, spec)

    def pin(folder: Path) -> None:
        for (role, name), file_id in located.file_ids.items():
            storage.link(file_id, folder / f"{role}.{name}")
        if weights:
            storage.link(weights.file_id, folder / "weights")

    def describe(call_id: str, url: str) -> WorkerCall:
        fields = located.describe(lambda role: f"{url}/{role}.")
        job, file = JobInputs(spec=spec, **fields), None
        if weights:
            file = StoredFile(
                url=f"{url}/weights", sha256=weights.sha256, size_bytes=weights.size_bytes
            )
        return WorkerCall(id=call_id, kind=needs.kind, job=job, weights=file)

    async with storage.scratch() as folder:
        await asyncio.to_thread(pin, folder)
        answer = await ask(service, PendingCall(describe, folder, needs), seconds)
    if isinstance(answer, JobError):
        return answer
    try:
        return shape.model_validate_json(storage.path(answer.file_id).read_bytes())
    except ValueError:
        raise Rejection(502, "errand_failed", "The worker's answer could not be read.") from None
    finally:
        storage.remove([answer.file_id])


async def able_workers(service: Runtime, needs: Needs) -> list[WorkerOffer]:
    """At least one, or else a refusal that says what is missing."""
    offers = [row.offer for row in await service.read(workers.online) if not row.leaving]
    suited = [offer for offer in offers if needs.are_met_by(offer)]
    if able := [offer for offer in suited if not offer.problem_of(None)]:
        return able
    start = "trainport worker" + " --allow-code" * needs.code
    if suited and (problem := suited[0].problem_of(None)):
        detail = f"No worker can {needs.kind} now. On {suited[0].name}: {problem.message}"
    elif needs.extras:
        detail = (
            f"No worker that is online can {needs.kind} this model. That takes "
            f"{how_to_get(*sorted(needs.extras), where='a worker')}, and start it with `{start}`."
        )
    elif offers:
        detail = f"No worker that is online may {needs.kind} this. Start one with `{start}`."
    else:
        detail = f"No worker is online to {needs.kind}. Start one with `{start}`."
    raise Rejection(503, "no_worker", detail)


def shutting_down() -> Rejection:
    return Rejection(
        503, "shutting_down", "The service is stopping. Send this again once it is back."
    )


async def _await_answer(
    service: Runtime, pending: PendingCall, seconds: float
) -> Upload | JobError:
    deadline = service.deadline(seconds)
    with service.signals.watch(CALLS, WORKERS) as watch, service.calls.posted(pending):
        while pending.answer is None:
            holder = pending.holder
            offers = await able_workers(service, pending.needs)
            able = {boot_of(offer) for offer in offers if pending.may_go_to(offer)}
            if not able and pending.answer is None:
                return next(iter(pending.no_room.values()))
            if holder and holder not in able and pending.answer is None:
                service.calls.take_back(pending)
            if not await watch.wait(deadline) and pending.answer is None:
                if service.signals.closed:
                    raise shutting_down()
                detail = f"No worker finished this in {seconds:g} s."
                raise Rejection(504, "errand_timeout", detail)
        return pending.answer
