"""Has a worker export a job's trained model."""

import asyncio
from pathlib import Path
from typing import Literal

from trainport.metadata import ModelMetadata
from trainport.protocol import MAX_CALL_SECONDS, MAX_MERGE_SECONDS, StoredFile, WorkerCall
from trainport_service.errors import Rejection
from trainport_service.jobs import results
from trainport_service.jobs.results import METADATA, ONNX, WEIGHTS
from trainport_service.runtime import Runtime
from trainport_service.serving import targets
from trainport_service.serving.state import Target
from trainport_service.storage import Upload
from trainport_service.worker_calls.asking import able_workers, ask
from trainport_service.worker_calls.pending import Needs, PendingCall

Kind = Literal["export", "merge"]

MERGED = "huggingface.tar"


async def export(service: Runtime, job_id: str, name: str) -> None:
    """Make and store one of `results.EXPORTS`, unless the job has it."""
    if await service.read(results.has_artifact, job_id, name):
        return
    with service.call_limiter.place():
        async with service.exports.setdefault(job_id, asyncio.Lock()):
            if await service.read(results.has_artifact, job_id, name):
                return
            target = await targets.of_job(service, job_id)
            made = await run_call(service, target, "export" if name == ONNX else "merge")
            source = target.files[WEIGHTS].sha256
            await service.record([made.file_id], results.add_export, job_id, made, source, name)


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


async def run_call(service: Runtime, target: Target, kind: Kind) -> Upload:
    """The worker's result, which the caller must record or remove."""
    storage, model = service.store.storage, target.metadata.model
    _check_export(kind, target.metadata)
    extras = ["onnx" if kind == "export" else None, model.extra]
    needs = Needs(kind, frozenset(filter(None, extras)), model.name == "custom")
    await able_workers(service, needs)

    def pin(folder: Path) -> None:
        """So that they last, whatever becomes of the job."""
        for name, file in target.files.items():
            storage.link(file.file_id, folder / name)

    def describe(call_id: str, url: str) -> WorkerCall:
        files = {
            name: StoredFile(url=f"{url}/{name}", sha256=file.sha256, size_bytes=file.size_bytes)
            for name, file in target.files.items()
        }
        metadata, weights = files.pop(METADATA), files.pop(WEIGHTS)
        return WorkerCall(id=call_id, kind=kind, metadata=metadata, weights=weights, bundles=files)

    seconds = MAX_MERGE_SECONDS if kind == "merge" else MAX_CALL_SECONDS
    async with storage.scratch() as folder:
        await storage.call(pin, folder)
        answer = await ask(service, PendingCall(describe, folder, needs), seconds)
    if isinstance(answer, Upload):
        return answer
    detail = f"The worker could not {kind} ({answer.code}): {answer.message}"
    raise Rejection(502, "errand_failed", detail)
