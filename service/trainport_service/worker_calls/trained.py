"""Has a worker do something with a job's trained model: predict, or export it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError
from sqlmodel import Session

from trainport.language import GenerationOptions
from trainport.manifest import Manifest
from trainport.metadata import ModelMetadata
from trainport.protocol import MAX_CALL_SECONDS, StoredFile, WorkerCall
from trainport.refusal import Refusal
from trainport_service.errors import Rejection
from trainport_service.jobs import results
from trainport_service.jobs.inputs import stored_dataset
from trainport_service.jobs.results import METADATA, ONNX, WEIGHTS
from trainport_service.runtime import Runtime
from trainport_service.storage import Upload
from trainport_service.tables import ArtifactRow, UserFileRow
from trainport_service.worker_calls.asking import able_workers, ask
from trainport_service.worker_calls.pending import Needs, PendingCall

Kind = Literal["predict", "export", "merge"]

MERGED = "huggingface.tar"


@dataclass(frozen=True)
class TrainedModel:
    metadata: ModelMetadata
    files: dict[str, ArtifactRow | UserFileRow]
    """The weights, the model metadata, and under its id the bundle of a custom model."""
    folder: Path
    """Holds these files, whatever becomes of the job, and then the stored form of any rows."""
    needs: Needs


@asynccontextmanager
async def opened(service: Runtime, job_id: str, kind: Kind) -> AsyncIterator[TrainedModel]:
    """Refuses at once, before any rows are received, if no worker could do the worker call."""
    storage = service.store.storage
    weights, metadata_row = await service.read(results.model_files, job_id)
    files: dict[str, ArtifactRow | UserFileRow] = {WEIGHTS: weights, METADATA: metadata_row}

    def pin(folder: Path) -> ModelMetadata:
        for name, row in files.items():
            storage.link(row.file_id, folder / name)
        try:
            with storage.open(metadata_row.file_id) as file:
                return ModelMetadata.model_validate_json(file.read())
        except ValidationError:
            detail = f"The job's {METADATA} is not one that this release can read. Train it again."
            raise Rejection(409, "no_model", detail) from None

    async with storage.scratch() as folder:
        metadata = await storage.call(pin, folder)
        _check_export(kind, metadata)
        if bundle := metadata.model.bundle:
            files[bundle] = await service.read(_bundle, bundle)
            await asyncio.to_thread(storage.link, files[bundle].file_id, folder / bundle)
        extras = ["onnx" if kind == "export" else None, metadata.model.extra]
        needs = Needs(kind, frozenset(filter(None, extras)), metadata.model.name == "custom")
        await able_workers(service, needs)
        yield TrainedModel(metadata, files, folder, needs)


def _check_export(kind: Kind, metadata: ModelMetadata) -> None:
    if kind == "export" and metadata.inputs.kind == "chat":
        detail = f"A language model has no {ONNX}. Ask for {MERGED}, which transformers loads."
        raise Rejection(404, "not_found", detail)
    if kind == "merge" and metadata.model.name != "huggingface":
        detail = (
            f"Only a `huggingface` model has a {MERGED}, and this one is `{metadata.model.name}`. "
            f"Ask for {WEIGHTS} or {ONNX}."
        )
        raise Rejection(404, "not_found", detail)


def _bundle(session: Session, file_id: str) -> UserFileRow:
    if row := session.get(UserFileRow, file_id):
        return row
    detail = (
        f"The model's code, {file_id}, has been deleted. Send it again, and submit a job with it "
        "and init_from."
    )
    raise Rejection(409, "input_deleted", detail)


async def run_call(
    service: Runtime,
    model: TrainedModel,
    rows: Manifest | Upload | None = None,
    keep: Sequence[str] = (),
    generation: GenerationOptions | None = None,
) -> Upload:
    """The worker's result, which the caller must record or remove.

    `rows` lie in the model's folder: in their stored form, or as one file of JSON.
    """

    def describe(call_id: str, url: str) -> WorkerCall:
        named = model.files | ({rows.file_id: rows} if isinstance(rows, Upload) else {})
        files = {
            name: StoredFile(url=f"{url}/{name}", sha256=row.sha256, size_bytes=row.size_bytes)
            for name, row in named.items()
        }
        return WorkerCall(
            id=call_id,
            kind=model.needs.kind,
            metadata=files.pop(METADATA),
            weights=files.pop(WEIGHTS),
            rows=stored_dataset(rows, f"{url}/") if isinstance(rows, Manifest) else None,
            json_rows=files.pop(rows.file_id) if isinstance(rows, Upload) else None,
            bundles=files,
            keep=list(keep),
            generation=generation,
        )

    answer = await ask(service, PendingCall(describe, model.folder, model.needs), MAX_CALL_SECONDS)
    if isinstance(answer, Upload):
        return answer
    if answer.code == "invalid_input" and rows:
        raise Refusal("file", answer.message)
    detail = f"The worker could not {model.needs.kind} ({answer.code}): {answer.message}"
    raise Rejection(502, "errand_failed", detail)


async def export(service: Runtime, job_id: str, name: str) -> None:
    """Make and store one of `results.EXPORTS`, unless the job has it."""
    if await service.read(results.has_artifact, job_id, name):
        return
    with service.call_limiter.place():
        async with service.exports.setdefault(job_id, asyncio.Lock()):
            if await service.read(results.has_artifact, job_id, name):
                return
            async with opened(service, job_id, "export" if name == ONNX else "merge") as model:
                made = await run_call(service, model)
                source = model.files[WEIGHTS].sha256
                await service.record([made.file_id], results.add_export, job_id, made, source, name)
