"""Has a worker do something with a job's trained model: predict, or export it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError
from sqlmodel import Session

from service.errands.asking import able_workers, ask
from service.errands.tickets import Needs, Ticket
from service.errors import Rejection
from service.jobs import results
from service.jobs.inputs import stored_dataset
from service.jobs.results import CARD, ONNX, WEIGHTS
from service.runtime import Runtime
from service.storage import Upload
from service.tables import ArtifactRow, UserFileRow
from trainport.card import Card
from trainport.manifest import Manifest
from trainport.protocol import MAX_ERRAND_SECONDS, Errand, StoredFile
from trainport.refusal import Refusal

Kind = Literal["predict", "export"]


@dataclass(frozen=True)
class TrainedModel:
    card: Card
    files: dict[str, ArtifactRow | UserFileRow]
    """The weights, the card, and under its id the bundle of a custom model."""
    folder: Path
    """Holds these files, whatever becomes of the job, and then the stored form of any rows."""
    needs: Needs


@asynccontextmanager
async def opened(service: Runtime, job_id: str, kind: Kind) -> AsyncIterator[TrainedModel]:
    """Refuses at once, before any rows are received, if no worker could do the errand."""
    storage = service.store.storage
    weights, card_row = await service.read(results.model_files, job_id)
    files: dict[str, ArtifactRow | UserFileRow] = {WEIGHTS: weights, CARD: card_row}

    def pin(folder: Path) -> Card:
        for name, row in files.items():
            storage.link(row.file_id, folder / name)
        try:
            return Card.model_validate_json((folder / CARD).read_bytes())
        except ValidationError:
            detail = f"The job's {CARD} is not one that this release can read. Train it again."
            raise Rejection(409, "no_model", detail) from None

    async with storage.scratch() as folder:
        card = await asyncio.to_thread(pin, folder)
        if bundle := card.model.bundle:
            files[bundle] = await service.read(_bundle, bundle)
            await asyncio.to_thread(storage.link, files[bundle].file_id, folder / bundle)
        extras = {"onnx": kind == "export", "huggingface": bool(card.model.repo)}
        needs = Needs(kind, frozenset(filter(extras.get, extras)), card.model.name == "custom")
        await able_workers(service, needs)
        yield TrainedModel(card, files, folder, needs)


def _bundle(session: Session, file_id: str) -> UserFileRow:
    if row := session.get(UserFileRow, file_id):
        return row
    detail = (
        f"The model's code, {file_id}, has been deleted. Send it again, and submit a job with it "
        "and init_from."
    )
    raise Rejection(409, "input_deleted", detail)


async def run_errand(
    service: Runtime,
    model: TrainedModel,
    rows: Manifest | Upload | None = None,
    keep: Sequence[str] = (),
) -> Upload:
    """The worker's result, which the caller must record or remove.

    `rows` lie in the model's folder: in their stored form, or as one file of JSON.
    """

    def describe(errand_id: str, url: str) -> Errand:
        named = model.files | ({rows.file_id: rows} if isinstance(rows, Upload) else {})
        files = {
            name: StoredFile(url=f"{url}/{name}", sha256=row.sha256, size_bytes=row.size_bytes)
            for name, row in named.items()
        }
        return Errand(
            id=errand_id,
            kind=model.needs.kind,
            card=files.pop(CARD),
            weights=files.pop(WEIGHTS),
            rows=stored_dataset(rows, f"{url}/") if isinstance(rows, Manifest) else None,
            json_rows=files.pop(rows.file_id) if isinstance(rows, Upload) else None,
            bundles=files,
            keep=list(keep),
        )

    answer = await ask(service, Ticket(describe, model.folder, model.needs), MAX_ERRAND_SECONDS)
    if isinstance(answer, Upload):
        return answer
    if answer.code == "invalid_input" and rows:
        raise Refusal("file", answer.message)
    detail = f"The worker could not {model.needs.kind} ({answer.code}): {answer.message}"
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
