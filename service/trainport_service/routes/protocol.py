"""The routes through which a worker runs an assignment. `trainport.protocol` defines them."""

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from sqlmodel import Session, select

from trainport import result_pack
from trainport.files import sync_to_disk
from trainport.protocol import CheckpointPart, ReportBatch, is_artifact_name
from trainport.refusal import Refusal
from trainport.spec import MAX_DEVICES
from trainport.transfers import MAX_PIECES, TransferPlan, TransferRequest
from trainport_service.cluster import reports
from trainport_service.errors import Rejection
from trainport_service.jobs import inputs
from trainport_service.routes.common import (
    BINARY,
    MAX_INTEGER,
    Responses,
    Service,
    file_for_worker,
    refusals,
)
from trainport_service.routes.strict import StrictRoute, read_body
from trainport_service.runtime import Runtime
from trainport_service.storage import Storage, Upload, checksum_mismatch
from trainport_service.tables import CheckpointRow

router = APIRouter(prefix="/v1/workers", tags=["Worker protocol"], route_class=StrictRoute)

AssignmentId = Annotated[str, Path(description="The assignment's id.")]
FileName = Annotated[
    str, Path(pattern="^[A-Za-z0-9_][A-Za-z0-9._-]{0,199}$", description="The file's name.")
]
ArtifactName = Annotated[str, Path(description="Its name, which may have folders.")]
Sha256 = Annotated[
    str, Query(pattern="^[0-9a-f]{64}$", description="The file's SHA-256, in hexadecimal.")
]
TransferKey = Annotated[
    str, Path(pattern="^[0-9a-f]{32}$", description="The worker's random name for the transfer.")
]
Piece = Annotated[int, Path(ge=0, lt=MAX_PIECES, description="The piece's number, from 0.")]
SentAs = Annotated[
    str | None,
    Query(
        pattern="^[0-9a-f]{32}$",
        description="The transfer that has brought the file. Then there is no body.",
    ),
]

_STEP = "The optimizer steps that had been taken."
_REPEAT = "Tells an attempt's checkpoints of one step apart. A later one has a higher number."
ENDED = refusals({409: "`assignment_ended`: the worker should end its processes."})
NOT_STORED = refusals(
    {
        400: "`checksum_mismatch` or `invalid_piece`: send it again.",
        410: "`upload_lost`: ask for the plan again.",
        503: "`storage_unavailable`: the bucket is away.",
        507: "`disk_full`: nothing was stored.",
    }
)
FILE_BODY = {"requestBody": {"required": True, "content": BINARY}}
FILE_REPLY: Responses = {
    200: {"description": "The file.", "content": BINARY},
    206: {"description": "The `Range` that was asked for.", "content": BINARY},
    307: {"description": "`Location` is a signed URL of the bucket, which takes no key."},
}


@router.post("/assignments/{assignment_id}/reports", status_code=204, responses=ENDED)
async def send_reports(service: Service, assignment_id: AssignmentId, batch: ReportBatch) -> None:
    """Report epochs, progress, warnings, output and, last of all, the exit."""
    await service.write_in_batch(reports.take, assignment_id, batch)


@router.put("/assignments/{assignment_id}/uploads/{key}", responses=ENDED | NOT_STORED)
async def plan_upload(
    service: Service, assignment_id: AssignmentId, key: TransferKey, asked: TransferRequest
) -> TransferPlan:
    """Begin to send a large file in pieces, or get fresh URLs for them."""
    await service.read(reports.standing, assignment_id)
    url = f"{router.prefix}/assignments/{assignment_id}/uploads/{key}"
    return await service.transfers.plan(assignment_id, key, asked, url)


@router.put(
    "/assignments/{assignment_id}/uploads/{key}/{piece}",
    status_code=204,
    responses=NOT_STORED,
    openapi_extra=FILE_BODY,
)
async def upload_piece(
    service: Service, request: Request, assignment_id: AssignmentId, key: TransferKey, piece: Piece
) -> None:
    """Send the next piece."""
    await service.transfers.receive(assignment_id, key, piece, request.stream())


@router.put(
    "/assignments/{assignment_id}/checkpoint",
    status_code=204,
    responses=ENDED | NOT_STORED,
    openapi_extra=FILE_BODY,
)
async def upload_checkpoint(
    service: Service,
    request: Request,
    assignment_id: AssignmentId,
    epoch: Annotated[int, Query(ge=0, le=MAX_INTEGER, description="The complete epochs.")],
    step: Annotated[int, Query(ge=0, le=MAX_INTEGER, description=_STEP)],
    sha256: Sha256,
    upload: SentAs = None,
    repeat: Annotated[int, Query(ge=0, lt=2**31, description=_REPEAT)] = 0,
    part: Annotated[int, Query(ge=0, lt=MAX_DEVICES, description="Which part this is.")] = 0,
    parts: Annotated[int, Query(ge=1, le=MAX_DEVICES, description="How many there are.")] = 1,
) -> None:
    """Store a part of a checkpoint.

    Once it is whole, a checkpoint takes the place of any other of its step. The newest two stay.
    """
    if part >= parts:
        raise Refusal("part", f"Parts are numbered from 0. Give less than {parts}.")
    which = CheckpointPart(epoch=epoch, step=step, repeat=repeat, part=part, parts=parts)
    record = partial(reports.take_checkpoint, part=which)
    await _receive(service, request, assignment_id, sha256, upload, record)


@router.get(
    "/assignments/{assignment_id}/checkpoints/{name}",
    response_class=Response,
    responses=FILE_REPLY
    | ENDED
    | refusals({404: "`not_found` or `file_missing`: try the checkpoint before it."}),
)
async def download_checkpoint(
    service: Service,
    request: Request,
    assignment_id: AssignmentId,
    name: FileName,
) -> Response:
    """Fetch a part of a checkpoint to resume from."""

    def find(session: Session) -> str:
        job_id = reports.standing(session, assignment_id).job_id
        query = select(CheckpointRow.file_id).where(CheckpointRow.job_id == job_id)
        if name in session.exec(query).all():
            return name
        raise Rejection(404, "not_found", "The job has no such checkpoint. Use another.")

    return await file_for_worker(service, request, await service.read(find))


@router.get(
    "/assignments/{assignment_id}/inputs/{role}/{name}",
    response_class=Response,
    responses=FILE_REPLY | ENDED,
)
async def download_input(
    service: Service,
    request: Request,
    assignment_id: AssignmentId,
    role: Annotated[str, Path(description="`dataset`, `validation` or `model`.")],
    name: FileName,
) -> Response:
    """Fetch a file of the job's datasets, or of the model that it starts from."""

    def find(session: Session) -> str:
        return inputs.file_id(session, reports.standing(session, assignment_id).job_id, role, name)

    return await file_for_worker(service, request, await service.read(find))


@router.put(
    "/assignments/{assignment_id}/artifacts/{name:path}",
    status_code=204,
    responses=ENDED | NOT_STORED,
    openapi_extra=FILE_BODY,
)
async def upload_artifact(
    service: Service,
    request: Request,
    assignment_id: AssignmentId,
    name: ArtifactName,
    sha256: Sha256,
    upload: SentAs = None,
) -> None:
    """Store an artifact, in place of any other of its name."""
    record = partial(reports.take_artifact, name=_artifact_name(name))
    await _receive(service, request, assignment_id, sha256, upload, record)


@router.put(
    "/assignments/{assignment_id}/artifacts",
    status_code=204,
    responses=ENDED | NOT_STORED,
    openapi_extra=FILE_BODY,
)
async def upload_small_artifacts(
    service: Service, request: Request, assignment_id: AssignmentId, sha256: Sha256
) -> None:
    """Store several small artifacts, all or none. `trainport.result_pack` defines the body."""
    await service.glance(reports.standing, assignment_id)
    body = await read_body(request, result_pack.MAX_BYTES)
    if (found := hashlib.sha256(body).hexdigest()) != sha256:
        raise checksum_mismatch(found)
    try:
        names, files = result_pack.decode(body)
    except ValueError:
        raise Refusal("body", "Send a line of names and hashes, and then those files.") from None
    ids = await asyncio.to_thread(_write_all, service.store.storage, files)
    uploads = {name: Upload(ids[key], key, len(files[key])) for name, key in names.items()}
    await service.record(list(ids.values()), reports.take_artifacts, assignment_id, uploads)


@router.post("/assignments/{assignment_id}/artifacts/{name:path}", status_code=204, responses=ENDED)
async def link_artifact(
    service: Service, assignment_id: AssignmentId, name: ArtifactName, sha256: Sha256
) -> None:
    """Give an artifact that the job has a second name, so that it is sent and stored once."""
    await service.write(reports.link_artifact, assignment_id, sha256, _artifact_name(name))


def _write_all(storage: Storage, files: dict[str, bytes]) -> dict[str, str]:
    """An id for each. So few are written sooner by one thread than by `receive_small`."""
    ids = {key: secrets.token_hex(16) for key in files}
    paths = [storage.path(file_id) for file_id in ids.values()]
    try:
        for path, content in zip(paths, files.values(), strict=True):
            path.write_bytes(content)
        for path in (*paths, paths[0].parent):
            sync_to_disk(path)
    except BaseException:
        storage.remove(ids.values())
        raise
    return ids


def _artifact_name(name: str) -> str:
    if not is_artifact_name(name):
        raise Refusal("name", "Give a relative path of up to 200 printable characters.")
    return name


async def receive_file(
    service: Runtime,
    request: Request,
    work: str,
    sha256: str,
    key: str | None,
    take: Callable[[Upload], Awaitable[None]],
) -> None:
    """From the body, or else from the pieces that were sent under `key`."""
    if key:
        await service.transfers.finish(work, key, sha256, take)
    else:
        await take(await service.store.storage.receive(request.stream(), sha256))


async def _receive(
    service: Runtime,
    request: Request,
    assignment_id: str,
    sha256: str,
    key: str | None,
    record: Callable[..., None],
) -> None:
    async def take(upload: Upload) -> None:
        await service.record([upload.file_id], record, assignment_id, upload)

    await service.glance(reports.standing, assignment_id)
    await receive_file(service, request, assignment_id, sha256, key, take)
