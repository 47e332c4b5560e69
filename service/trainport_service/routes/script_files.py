"""The routes for a script's many files. `trainport.script_files` defines them."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from sqlmodel import Session

from trainport import script_files as packs
from trainport.refusal import Refusal
from trainport.script_files import PACK_BYTES, PACK_FILES, Contents, FileSet
from trainport_service import queue
from trainport_service.cluster.reports import standing
from trainport_service.database.change import Change
from trainport_service.errors import Rejection
from trainport_service.jobs import script_files
from trainport_service.routes.common import BINARY, Service, file_for_worker
from trainport_service.routes.protocol import (
    ENDED,
    FILE_BODY,
    FILE_REPLY,
    NOT_STORED,
    AssignmentId,
    SentAs,
    Sha256,
    receive_file,
)
from trainport_service.routes.strict import StrictRoute, read_body
from trainport_service.storage import Upload

router = APIRouter(
    prefix="/v1/workers/assignments/{assignment_id}/files",
    tags=["Worker protocol"],
    route_class=StrictRoute,
)


@router.put("", responses=ENDED)
async def store_script_files(
    service: Service, assignment_id: AssignmentId, files: FileSet
) -> Contents:
    """Store what a script has written, or learn which of its files must be sent first."""

    def store(change: Change) -> list[str]:
        part = standing(change.session, assignment_id)
        return script_files.store(change, queue.find(change, part.job_id), part, files)

    return Contents(sha256=await service.write(store))


@router.put("/pack", status_code=204, responses=ENDED | NOT_STORED, openapi_extra=FILE_BODY)
async def upload_pack(service: Service, request: Request, assignment_id: AssignmentId) -> None:
    """Send small files together."""
    await service.read(standing, assignment_id)
    files = await asyncio.to_thread(packs.unpack, await read_body(request, PACK_BYTES))
    uploads = await service.store.storage.receive_small(files)
    await service.record([each.file_id for each in uploads], _take, assignment_id, uploads)


@router.put("/one", status_code=204, responses=ENDED | NOT_STORED, openapi_extra=FILE_BODY)
async def upload_script_file(
    service: Service,
    request: Request,
    assignment_id: AssignmentId,
    sha256: Sha256,
    upload: SentAs = None,
) -> None:
    """Send a larger file."""

    async def take(arrived: Upload) -> None:
        await service.record([arrived.file_id], _take, assignment_id, [arrived])

    await service.read(standing, assignment_id)
    await receive_file(service, request, assignment_id, sha256, upload, take)


@router.post(
    "/pack",
    response_class=Response,
    responses={200: {"description": "Those that the service has.", "content": BINARY}} | ENDED,
)
async def download_pack(
    service: Service, assignment_id: AssignmentId, wanted: Contents
) -> Response:
    """Fetch small files together."""
    found = await service.read(_find, assignment_id, wanted.sha256[:PACK_FILES])
    if len(wanted.sha256) > PACK_FILES or sum(each.size_bytes for each in found) > PACK_BYTES:
        detail = f"A pack holds {PACK_FILES} files and {PACK_BYTES // 2**20} MiB. Ask for fewer."
        raise Refusal("sha256", detail)
    files = await service.store.storage.read_small([each.file_id for each in found])
    return Response(packs.pack(files), media_type="application/octet-stream")


@router.get("/{sha256}", response_class=Response, responses=FILE_REPLY | ENDED)
async def download_script_file(
    service: Service,
    request: Request,
    assignment_id: AssignmentId,
    sha256: Annotated[str, Path(pattern="^[0-9a-f]{64}$", description="The file's SHA-256.")],
) -> Response:
    """Fetch a file that an earlier attempt saved, or another job's that is an input."""
    if not (found := await service.read(_find, assignment_id, [sha256])):
        raise Rejection(404, "not_found", "The job has no such file. Use its assignment's.")
    return await file_for_worker(service, request, found[0].file_id)


def _take(change: Change, assignment_id: str, uploads: list[Upload]) -> None:
    script_files.add_arrivals(change, standing(change.session, assignment_id), uploads)


def _find(session: Session, assignment_id: str, wanted: list[str]) -> list[Upload]:
    return list(script_files.find(session, standing(session, assignment_id), wanted).values())
