"""The routes through which a worker runs an assignment. `trainport.protocol` defines them."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from sqlmodel import Session, select

from trainport.protocol import CheckpointPart, ReportBatch, is_artifact_name
from trainport.refusal import Refusal
from trainport.spec import MAX_DEVICES
from trainport_service.cluster import reports
from trainport_service.errors import Rejection
from trainport_service.jobs import inputs
from trainport_service.routes.common import (
    BINARY,
    MAX_INTEGER,
    Responses,
    Service,
    download,
    refusals,
)
from trainport_service.routes.strict import StrictRoute
from trainport_service.runtime import Runtime
from trainport_service.tables import CheckpointRow

router = APIRouter(prefix="/v1/workers", tags=["Worker protocol"], route_class=StrictRoute)

AssignmentId = Annotated[str, Path(description="The assignment's id.")]
FileName = Annotated[
    str, Path(pattern="^[A-Za-z0-9_][A-Za-z0-9._-]{0,199}$", description="The file's name.")
]
Sha256 = Annotated[
    str, Query(pattern="^[0-9a-f]{64}$", description="The file's SHA-256, in hexadecimal.")
]

_STEP = "The optimizer steps that had been taken."
_REPEAT = "How many checkpoints the attempt had written at this step before."
_ENDED = refusals({409: "`assignment_ended`: the worker should end its processes."})
NOT_STORED = refusals(
    {400: "`checksum_mismatch`: send it again.", 507: "`disk_full`: nothing was stored."}
)
FILE_BODY = {"requestBody": {"required": True, "content": BINARY}}
FILE_REPLY: Responses = {200: {"description": "The file.", "content": BINARY}}


@router.post("/assignments/{assignment_id}/reports", status_code=204, responses=_ENDED)
async def send_reports(service: Service, assignment_id: AssignmentId, batch: ReportBatch) -> None:
    """Report epochs, progress, warnings, output and, last of all, the exit."""
    await service.write_in_batch(reports.take, assignment_id, batch)


@router.put(
    "/assignments/{assignment_id}/checkpoint",
    status_code=204,
    responses=_ENDED | NOT_STORED,
    openapi_extra=FILE_BODY,
)
async def upload_checkpoint(
    service: Service,
    request: Request,
    assignment_id: AssignmentId,
    epoch: Annotated[int, Query(ge=0, le=MAX_INTEGER, description="The complete epochs.")],
    step: Annotated[int, Query(ge=0, le=MAX_INTEGER, description=_STEP)],
    sha256: Sha256,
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
    await _receive(service, request, assignment_id, sha256, record)


@router.get(
    "/assignments/{assignment_id}/checkpoints/{name}",
    response_class=Response,
    responses=FILE_REPLY
    | _ENDED
    | refusals({404: "`not_found` or `file_missing`: try the checkpoint before it."}),
)
async def download_checkpoint(
    service: Service,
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

    return download(service.store.storage.open(await service.read(find)), {})


@router.get(
    "/assignments/{assignment_id}/inputs/{role}/{name}",
    response_class=Response,
    responses=FILE_REPLY | _ENDED,
)
async def download_input(
    service: Service,
    assignment_id: AssignmentId,
    role: Annotated[str, Path(description="`dataset`, `validation` or `model`.")],
    name: FileName,
) -> Response:
    """Fetch a file of the job's datasets, or of the model that it starts from."""

    def find(session: Session) -> str:
        return inputs.file_id(session, reports.standing(session, assignment_id).job_id, role, name)

    return download(service.store.storage.open(await service.read(find)), {})


@router.put(
    "/assignments/{assignment_id}/artifacts/{name:path}",
    status_code=204,
    responses=_ENDED | NOT_STORED,
    openapi_extra=FILE_BODY,
)
async def upload_artifact(
    service: Service,
    request: Request,
    assignment_id: AssignmentId,
    name: Annotated[str, Path(description="Its name, which may have folders.")],
    sha256: Sha256,
) -> None:
    """Store an artifact, in place of any other of its name."""
    if not is_artifact_name(name):
        raise Refusal("name", "Give a relative path of up to 200 printable characters.")
    record = partial(reports.take_artifact, name=name)
    await _receive(service, request, assignment_id, sha256, record)


async def _receive(
    service: Runtime, request: Request, assignment_id: str, sha256: str, record: Callable[..., None]
) -> None:
    await service.read(reports.standing, assignment_id)
    upload = await service.store.storage.receive(request.stream(), sha256)
    await service.record([upload.file_id], record, assignment_id, upload)
