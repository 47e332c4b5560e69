"""Finds the model that a job's id or an endpoint's name stands for."""

from dataclasses import replace

from pydantic import ValidationError
from sqlalchemy import bindparam
from sqlmodel import Session, col, select

from trainport.metadata import ModelMetadata
from trainport.refusal import Refusal
from trainport_service import queue
from trainport_service.errors import Rejection
from trainport_service.jobs import results
from trainport_service.jobs.results import METADATA, WEIGHTS
from trainport_service.runtime import Runtime
from trainport_service.serving import records
from trainport_service.serving.state import Awake, Target
from trainport_service.storage import Upload
from trainport_service.tables import ArtifactRow, JobRow, UserFileRow

_MODEL_FILES = select(
    ArtifactRow.name, ArtifactRow.file_id, ArtifactRow.sha256, ArtifactRow.size_bytes
).where(ArtifactRow.job_id == bindparam("job"), col(ArtifactRow.name).in_([WEIGHTS, METADATA]))


async def of_job(service: Runtime, job_id: str) -> Target:
    """With the weights that it has now."""
    files = await service.glance(_model_files, job_id)
    hashes = [files[name].sha256 if name in files else "" for name in (METADATA, WEIGHTS)]
    warm = service.serving.replicas.get((hashes[0], hashes[1], None))
    if warm and warm.target.job_id == job_id:  # This spares reading the job.
        metadata, runs_code = warm.target.metadata, warm.target.runs_code
    else:
        files, runs_code = await service.read(_artifacts, job_id)
        metadata = await _metadata(service, files[METADATA])
    if bundle := metadata.model.bundle:
        files[bundle] = await service.glance(_bundle, bundle)
    return Target(job_id, files, metadata, runs_code)


async def of_version(service: Runtime, name: str, version: int | None = None) -> Target:
    deployment, row, files = await service.read(records.deployment, name, version)
    metadata = await _metadata(service, files[METADATA])
    return Target(row.job_id, files, metadata, row.runs_code, deployment)


async def of_endpoint(service: Runtime, name: str) -> Target:
    """Its present version. This wakes it, and while it is awake the database is not asked."""
    serving = service.serving
    while name not in serving.awake:
        changes = serving.changes
        target = await of_version(service, name)
        if changes == serving.changes:
            serving.awake.setdefault(name, Awake(target))
            serving.announce()
    return serving.awake[name].target


def base_of(target: Target) -> Target:
    if target.metadata.inputs.kind != "chat":
        raise Refusal("base", "Only a language model takes this option. Remove it.")
    return replace(target, base=True)


def _model_files(session: Session, job_id: str) -> dict[str, Upload]:
    rows = session.connection().execute(_MODEL_FILES, {"job": job_id})
    return {row.name: Upload(row.file_id, row.sha256, row.size_bytes) for row in rows}


def _artifacts(session: Session, job_id: str) -> tuple[dict[str, Upload], bool]:
    job = session.get(JobRow, job_id)  # Held, so that it is read once.
    rows = zip((WEIGHTS, METADATA), results.model_files(session, job_id), strict=True)
    assert job is not None
    files = {name: Upload(row.file_id, row.sha256, row.size_bytes) for name, row in rows}
    return files, queue.spec_of(job).runs_code


def _bundle(session: Session, file_id: str) -> Upload:
    if row := session.get(UserFileRow, file_id):
        return Upload(row.file_id, row.sha256, row.size_bytes)
    detail = (
        f"The model's code, {file_id}, has been deleted. Send it again, and submit a job with it "
        "and init_from."
    )
    raise Rejection(409, "input_deleted", detail)


async def _metadata(service: Runtime, stored: Upload) -> ModelMetadata:
    """It may hold a tokenizer, so it is read once for as long as its model is warm."""

    def read() -> ModelMetadata:
        with service.store.storage.open(stored.file_id) as file:
            try:
                return ModelMetadata.model_validate_json(file.read())
            except ValidationError:
                detail = f"The job's {METADATA} is not one that this release can read. Train again."
                raise Rejection(409, "no_model", detail) from None

    known = service.serving.metadata
    async with service.serving.lock(f"metadata {stored.sha256}"):
        return known.get(stored.sha256) or known.setdefault(
            stored.sha256, await service.store.storage.call(read)
        )
