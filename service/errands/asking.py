"""Posts an errand and waits for a worker's answer."""

from service.cluster import workers
from service.errands.tickets import Boot, Needs, Ticket, boot_of
from service.errors import Rejection
from service.runtime import Runtime
from service.signals import ERRANDS, WORKERS
from service.storage import Upload
from trainport.protocol import WorkerOffer
from trainport.resources import JobError


async def ask(service: Runtime, ticket: Ticket, seconds: float) -> Upload | JobError:
    """The caller must record or remove a result. A lost worker's errand goes to another."""
    try:
        return await _await_answer(service, ticket, seconds)
    except BaseException:
        if isinstance(ticket.answer, Upload):
            service.store.storage.remove([ticket.answer.file_id])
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


async def _await_answer(service: Runtime, ticket: Ticket, seconds: float) -> Upload | JobError:
    deadline = service.deadline(seconds)
    with service.signals.watch(ERRANDS, WORKERS) as watch, service.errands.posted(ticket):
        while ticket.answer is None:
            holder = ticket.holder
            able: set[Boot] = set(map(boot_of, await able_workers(service, ticket.needs)))
            if holder and holder not in able and ticket.answer is None:
                service.errands.take_back(ticket)
            if not await watch.wait(deadline) and ticket.answer is None:
                if service.signals.closed:
                    detail = "The service is stopping. Send this again once it is back."
                    raise Rejection(503, "shutting_down", detail)
                detail = f"No worker finished this in {seconds:g} s."
                if ticket.needs.kind == "predict":
                    detail += " Send fewer rows at a time, or add a worker."
                raise Rejection(504, "errand_timeout", detail)
        return ticket.answer
