"""Has a worker do something with a job's trained model: predict, or export it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from service import results, workers
from service.errands import Boot, Ticket, boot_of
from service.errors import Rejection
from service.inputs import stored_dataset
from service.results import CARD, ONNX, WEIGHTS
from service.runtime import Runtime
from service.signals import ERRANDS, WORKERS
from service.storage import Upload
from service.tables import ArtifactRow
from trainport.card import Card
from trainport.manifest import Manifest
from trainport.protocol import MAX_ERRAND_SECONDS, Errand, StoredFile
from trainport.refusal import Refusal
from trainport.resources import JobError

Kind = Literal["predict", "export"]


@dataclass(frozen=True)
class TrainedModel:
    card: Card
    files: dict[str, ArtifactRow]
    folder: Path
    """Holds the two files, whatever becomes of the job, and then the stored form of any rows."""
    kind: Kind

    @property
    def extras(self) -> frozenset[str]:
        needed = {"onnx": self.kind == "export", "huggingface": bool(self.card.model.repo)}
        return frozenset(extra for extra, is_needed in needed.items() if is_needed)


@asynccontextmanager
async def opened(service: Runtime, job_id: str, kind: Kind) -> AsyncIterator[TrainedModel]:
    """Refuses at once, before any rows are received, if no worker could do the errand."""
    storage = service.store.storage
    files = {row.name: row for row in await service.read(results.model_files, job_id)}

    def pin(folder: Path) -> Card:
        for name, row in files.items():
            storage.link(row.file_id, folder / name)
        try:
            return Card.model_validate_json((folder / CARD).read_bytes())
        except ValidationError:
            detail = f"The job's {CARD} is not one that this release can read. Train it again."
            raise Rejection(409, "no_model", detail) from None

    async with storage.scratch() as folder:
        model = TrainedModel(await asyncio.to_thread(pin, folder), files, folder, kind)
        await _able_workers(service, model)
        yield model


async def run_errand(
    service: Runtime,
    model: TrainedModel,
    rows: Manifest | None = None,
    keep: Sequence[str] = (),
) -> Upload:
    """The worker's result, which the caller must record or remove."""

    def describe(errand_id: str, url: str) -> Errand:
        files = {
            name: StoredFile(url=f"{url}/{name}", sha256=row.sha256, size_bytes=row.size_bytes)
            for name, row in model.files.items()
        }
        return Errand(
            id=errand_id,
            kind=model.kind,
            card=files[CARD],
            weights=files[WEIGHTS],
            rows=rows and stored_dataset(rows, url),
            keep=list(keep),
        )

    ticket = Ticket(describe, model.folder, model.extras)
    try:
        answer = await _await_answer(service, model, ticket)
    except BaseException:
        if isinstance(ticket.answer, Upload):
            service.store.storage.remove([ticket.answer.file_id])
        raise
    if isinstance(answer, Upload):
        return answer
    if answer.code == "invalid_input" and rows:
        raise Refusal("file", answer.message)
    detail = f"The worker could not {model.kind} ({answer.code}): {answer.message}"
    raise Rejection(502, "errand_failed", detail)


async def export_onnx(service: Runtime, job_id: str) -> None:
    """Make and store the job's `model.onnx`, unless it has one."""
    if await service.read(results.has_artifact, job_id, ONNX):
        return
    with service.errand_line.place():
        async with service.exports.setdefault(job_id, asyncio.Lock()):
            if await service.read(results.has_artifact, job_id, ONNX):
                return
            async with opened(service, job_id, "export") as model:
                made = await run_errand(service, model)
                source = model.files[WEIGHTS].sha256
                await service.record([made.file_id], results.add_export, job_id, made, source)


async def _await_answer(service: Runtime, model: TrainedModel, ticket: Ticket) -> Upload | JobError:
    deadline = service.deadline(MAX_ERRAND_SECONDS)
    with service.signals.watch(ERRANDS, WORKERS) as watch, service.errands.posted(ticket):
        while ticket.answer is None:
            holder = ticket.holder
            able = await _able_workers(service, model)
            if holder and holder not in able and ticket.answer is None:
                service.errands.take_back(ticket)
            if not await watch.wait(deadline) and ticket.answer is None:
                if service.signals.closed:
                    detail = "The service is stopping. Send this again once it is back."
                    raise Rejection(503, "shutting_down", detail)
                detail = (
                    f"No worker finished this in {MAX_ERRAND_SECONDS} s. Send fewer rows at a "
                    "time, or add a worker."
                )
                raise Rejection(504, "errand_timeout", detail)
        return ticket.answer


async def _able_workers(service: Runtime, model: TrainedModel) -> set[Boot]:
    offers = [row.offer for row in await service.read(workers.online) if not row.leaving]
    if able := {boot_of(offer) for offer in offers if model.extras.issubset(offer.extras)}:
        return able
    if model.extras:
        extras = ",".join(sorted(model.extras))
        detail = (
            f"No worker that is online can {model.kind} this model. Run `pip install "
            f"'trainport[{extras}]'` on one, and start it again with `trainport worker`."
        )
    else:
        detail = f"No worker is online to {model.kind}. Start one with `trainport worker`."
    raise Rejection(503, "no_worker", detail)
