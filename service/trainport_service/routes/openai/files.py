"""Files to tune on, and the files of results."""

import asyncio
import shutil
from contextlib import AsyncExitStack, suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request, Response

from trainport.data_resources import FileRequest
from trainport.refusal import Refusal
from trainport_service.access import Caller
from trainport_service.data import reading, uploads
from trainport_service.errors import Rejection
from trainport_service.ingest import IngestRequest
from trainport_service.openai_protocol import files, results
from trainport_service.openai_protocol.replies import Deleted, FileObject, OpenAIList
from trainport_service.openai_protocol.requests import FileForm
from trainport_service.routes.common import BINARY, NO_SNIFFING, Service, stored_file
from trainport_service.routes.forms import HOW_TO_SEND, Form, documented, is_form, receive_form
from trainport_service.routes.openai.common import MayRepeat, once_read, refusals
from trainport_service.routes.strict import StrictRoute
from trainport_service.storage import Upload
from trainport_service.web.validation import validated

MAX_LISTED = 10_000

router = APIRouter(prefix="/files", route_class=StrictRoute)

FileId = Annotated[str, Path(description="The file's id.")]


@router.post(
    "",
    responses=refusals({507: "`disk_full`: nothing was stored."}),
    openapi_extra=documented(FileForm),
)
async def create_openai_file(
    service: Service, caller: Caller, request: Request, repeat: MayRepeat
) -> FileObject:
    """Upload chats or preference pairs. They are read at once, and a bad line is refused here."""
    storage = service.store.storage
    async with AsyncExitStack() as stack:
        stack.enter_context(service.upload_limiter.place())
        folder = await stack.enter_async_context(storage.scratch())
        source = folder / "upload"
        form = await receive_form(request, source, FileForm) if is_form(request) else Form()
        if form.filename is None:
            raise Refusal("file", f"This is required. {HOW_TO_SEND}")
        purpose = validated(FileForm, form.fields).purpose
        sent = uploads.Sent.of(
            caller.owner, repeat.key, FileRequest(), form.filename, form.sha256 + purpose
        )
        # The reader needs the file here, and the storage takes what it adopts.
        copy = await asyncio.to_thread(shutil.copyfile, source, folder / "as-sent")
        stored = await asyncio.to_thread(storage.adopt, copy)
        upload = Upload(stored, form.sha256, source.stat().st_size)
        file_id, dataset_id, is_new = await service.record(
            [stored], files.add, sent, upload, repeat
        )
        if is_new:
            work = IngestRequest(source=source, filename=form.filename, output=folder)
            reading.begin(service, dataset_id, work, stack.pop_all(), by_path=False)
    if error := (await once_read(service, dataset_id)).error:
        with suppress(Rejection):  # A repeat of this request may have been first.
            await service.write(files.delete, file_id)
        if error.code == "disk_full":
            raise Rejection(507, error.code, error.message)
        raise Refusal("file", error.message)
    return await get_openai_file(service, file_id)


@router.get("")
async def list_openai_files(
    service: Service,
    purpose: Annotated[
        str,
        Query(description="`fine-tune-results` lists the jobs' curves in place of the uploads."),
    ] = "fine-tune",
    after: Annotated[
        str | None,
        Query(pattern="^file_[0-9a-f]{20}$", description="Only those that follow this file."),
    ] = None,
    limit: Annotated[
        int, Query(ge=1, le=MAX_LISTED, description="The most items in the page.")
    ] = MAX_LISTED,
    order: Annotated[Literal["asc", "desc"], Query(description="By age.")] = "desc",
) -> OpenAIList[FileObject]:
    """The files that came through this protocol, by default newest first."""
    found: list[FileObject] = []
    if purpose == "fine-tune":
        found += await service.read(files.listed, after, limit + 1, order)
    elif purpose == "fine-tune-results":
        limit = min(limit, results.MAX_FILES_LISTED)
        found += await service.read(results.listed_files, after, limit + 1, order)
    return OpenAIList[FileObject].of(found, limit)


@router.get("/{file_id}")
async def get_openai_file(service: Service, file_id: FileId) -> FileObject:
    """A file's name, size and status."""
    if result := await service.read(results.result_file, file_id):
        return result[0]
    if file := await service.read(files.show, file_id):
        return file
    raise files.no_such_file(file_id)


@router.get("/{file_id}/content", response_class=Response, responses={200: {"content": BINARY}})
async def get_openai_file_content(
    service: Service, caller: Caller, request: Request, file_id: FileId
) -> Response:
    """The very bytes that were sent, for their owner or an admin; for a file of results, CSV."""
    if result := await service.read(results.result_file, file_id):
        return Response(result[1], headers=NO_SNIFFING, media_type="application/octet-stream")
    row = await service.read(files.find, file_id)
    caller.require_owner(row.owner, file_id)
    return await stored_file(service, request, row.file_id, {})


@router.delete("/{file_id}")
async def delete_openai_file(service: Service, caller: Caller, file_id: FileId) -> Deleted:
    """Remove a file and its dataset, unless a job that has not ended uses it."""
    if await service.read(results.result_file, file_id):
        raise Refusal("file_id", "A file of results goes with its job. Delete the job's model.")
    row = await service.read(files.find, file_id)
    caller.require_owner(row.owner, file_id)
    await service.write(files.delete, file_id)
    if task := service.readings.get(str(row.dataset_id)):
        task.cancel()
        await asyncio.wait([task])
    return Deleted(id=file_id, object="file")
