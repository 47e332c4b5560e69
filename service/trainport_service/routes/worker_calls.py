"""The routes through which a worker does a worker call. `trainport.protocol` defines them."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from trainport.resources import JobError
from trainport.transfers import TransferPlan, TransferRequest
from trainport_service.errors import Rejection, quoted
from trainport_service.routes.common import Service, download, file_for_worker, refusals
from trainport_service.routes.protocol import (
    FILE_BODY,
    FILE_REPLY,
    NOT_STORED,
    FileName,
    Piece,
    SentAs,
    Sha256,
    TransferKey,
    receive_file,
)
from trainport_service.routes.strict import StrictRoute
from trainport_service.storage import Upload

router = APIRouter(
    prefix="/v1/workers/calls/{call_id}",
    tags=["Worker protocol"],
    route_class=StrictRoute,
    responses=refusals({409: "`errand_ended`: the worker should end its process."}),
)

CallId = Annotated[str, Path(description="The worker call's id.")]


@router.get("/files/{name}", response_class=Response, responses=FILE_REPLY)
async def download_call_file(
    service: Service, request: Request, call_id: CallId, name: FileName
) -> Response:
    """Fetch a file of the call's model, datasets or code."""
    path = service.calls.standing(call_id).folder / name
    if file_id := service.store.storage.linked(path):
        return await file_for_worker(service, request, file_id)
    if not path.is_file():
        raise Rejection(
            404, "not_found", f"The worker call has no {quoted(name)}. Use its own URLs."
        )
    return download(path.open("rb"), {}, request)


@router.put("/uploads/{key}", responses=NOT_STORED)
async def plan_call_upload(
    service: Service, call_id: CallId, key: TransferKey, asked: TransferRequest
) -> TransferPlan:
    """Begin to send a large result in pieces, or get fresh URLs for them."""
    to_keep = service.calls.standing(call_id).needs.kind in ("export", "merge")
    url = f"/v1/workers/calls/{call_id}/uploads/{key}"
    return await service.transfers.plan(call_id, key, asked, url, to_keep=to_keep)


@router.put(
    "/uploads/{key}/{piece}", status_code=204, responses=NOT_STORED, openapi_extra=FILE_BODY
)
async def upload_call_piece(
    service: Service, request: Request, call_id: CallId, key: TransferKey, piece: Piece
) -> None:
    """Send the next piece."""
    await service.transfers.receive(call_id, key, piece, request.stream())


@router.put("/result", status_code=204, responses=NOT_STORED, openapi_extra=FILE_BODY)
async def upload_call_result(
    service: Service, request: Request, call_id: CallId, sha256: Sha256, upload: SentAs = None
) -> None:
    """End a worker call with its result."""

    async def take(result: Upload) -> None:
        try:
            service.calls.answer(call_id, result)
        except Rejection:
            service.store.storage.remove([result.file_id])
            raise

    service.calls.standing(call_id)
    await receive_file(service, request, call_id, sha256, upload, take)


@router.post("/failure", status_code=204)
async def fail_call(service: Service, call_id: CallId, error: JobError) -> None:
    """End a worker call with an error."""
    service.calls.answer(call_id, error)
