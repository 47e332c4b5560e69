"""Posts an errand and waits for a worker's answer."""

from trainport.protocol import WorkerOffer
from trainport.resources import JobError
from trainport_service.cluster import workers
from trainport_service.errors import Rejection
from trainport_service.runtime import Runtime
from trainport_service.signals import CALLS, WORKERS
from trainport_service.storage import Upload
from trainport_service.worker_calls.pending import Boot, Needs, PendingCall, boot_of


async def ask(service: Runtime, pending: PendingCall, seconds: float) -> Upload | JobError:
    """The caller must record or remove a result. A lost worker's errand goes to another."""
    try:
        return await _await_answer(service, pending, seconds)
    except BaseException:
        if isinstance(pending.answer, Upload):
            service.store.storage.remove([pending.answer.file_id])
        raise


async def able_workers(service: Runtime, needs: Needs) -> list[WorkerOffer]:
    """At least one, or else a refusal that says what is missing."""
    offers = [row.offer for row in await service.read(workers.online) if not row.leaving]
    if able := [offer for offer in offers if needs.are_met_by(offer)]:
        return able
    start = "trainport worker" + " --allow-code" * needs.code
    if needs.extras:
        detail = (
            f"No worker that is online can {needs.kind} this model. Run `pip install "
            f"'trainport[{','.join(sorted(needs.extras))}]'` on one, and start it with `{start}`."
        )
    elif offers:
        detail = f"No worker that is online may {needs.kind} this. Start one with `{start}`."
    else:
        detail = f"No worker is online to {needs.kind}. Start one with `{start}`."
    raise Rejection(503, "no_worker", detail)


async def _await_answer(
    service: Runtime, pending: PendingCall, seconds: float
) -> Upload | JobError:
    deadline = service.deadline(seconds)
    with service.signals.watch(CALLS, WORKERS) as watch, service.calls.posted(pending):
        while pending.answer is None:
            holder = pending.holder
            able: set[Boot] = set(map(boot_of, await able_workers(service, pending.needs)))
            if holder and holder not in able and pending.answer is None:
                service.calls.take_back(pending)
            if not await watch.wait(deadline) and pending.answer is None:
                if service.signals.closed:
                    detail = "The service is stopping. Send this again once it is back."
                    raise Rejection(503, "shutting_down", detail)
                detail = f"No worker finished this in {seconds:g} s."
                if pending.needs.kind == "predict":
                    detail += " Send fewer rows at a time, or add a worker."
                raise Rejection(504, "errand_timeout", detail)
        return pending.answer
