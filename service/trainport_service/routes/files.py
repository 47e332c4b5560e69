"""Files that jobs use as they are."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from trainport.data_resources import File, FileRequest
from trainport.refusal import Refusal
from trainport.resources import Page
from trainport_service.access import Caller
from trainport_service.data import uploads
from trainport_service.database.pages import page
from trainport_service.routes.common import (
    UPLOAD_REFUSALS,
    IdempotencyKey,
    Limit,
    Service,
    refusals,
)
from trainport_service.routes.forms import HOW_TO_SEND, Form, documented, is_form, receive_form
from trainport_service.routes.strict import StrictRoute
from trainport_service.storage import Upload
from trainport_service.web.validation import validated

router = APIRouter(prefix="/v1/files", tags=["Data"], route_class=StrictRoute)

FileId = Annotated[str, Path(description="The file's id.")]

_NO_SUCH_FILE = refusals({404: "`not_found`: there is no such file."})


@router.post(
    "",
    status_code=201,
    response_description="The file is stored. `Location` has its path.",
    responses=UPLOAD_REFUSALS,
    openapi_extra=documented(FileRequest),
)
async def create_file(
    service: Service,
    caller: Caller,
    request: Request,
    response: Response,
    key: IdempotencyKey = None,
) -> File:
    """Upload a file. The id of a safetensors file can be a job's `model.weights`."""
    storage = service.store.storage
    async with storage.scratch() as folder:
        path = folder / "upload"
        form = await receive_form(request, path, FileRequest) if is_form(request) else Form()
        if form.filename is None:
            raise Refusal("file", f"This is required. {HOW_TO_SEND}")
        asked = validated(FileRequest, form.fields)
        sent = uploads.Sent.of(caller.owner, key, asked, form.filename, form.sha256)
        if not (size := path.stat().st_size):
            raise Refusal("file", "The file is empty. Check that it was saved.")
        upload = Upload(await asyncio.to_thread(storage.adopt, path), form.sha256, size)
    file = await service.record([upload.file_id], uploads.add_file, sent, upload)
    response.headers["Location"] = f"{router.prefix}/{file.id}"
    return file


@router.get("")
async def list_files(
    service: Service,
    caller: Caller,
    sha256: Annotated[
        str | None,
        Query(pattern="^[0-9a-f]{64}$", description="Only your own files with this content."),
    ] = None,
    after: Annotated[
        str | None,
        Query(pattern="^file_[0-9a-f]{20}$", description="Only those older than this file."),
    ] = None,
    limit: Limit = 100,
) -> Page[File]:
    """The files, newest first."""
    copies_of = (caller.owner, sha256) if sha256 else None
    return page(await service.read(uploads.files, after, limit + 1, copies_of), limit)


@router.get("/{file_id}", responses=_NO_SUCH_FILE)
async def get_file(service: Service, file_id: FileId) -> File:
    """A file's name, size and hash."""
    return await service.read(uploads.file, file_id)


@router.delete(
    "/{file_id}",
    status_code=204,
    responses=_NO_SUCH_FILE | refusals({409: "`in_use`: a job that has not ended uses it."}),
)
async def delete_file(service: Service, caller: Caller, file_id: FileId) -> None:
    """Remove a file. The jobs that began from it can no longer be resumed."""
    caller.require_owner((await service.read(uploads.file, file_id)).owner, file_id)
    await service.write(uploads.delete_file, file_id)
