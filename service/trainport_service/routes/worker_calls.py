"""The routes through which a worker does a worker call. `trainport.protocol` defines them."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from trainport.resources import JobError
from trainport_service.errors import Rejection, quoted
from trainport_service.routes.common import Service, download, refusals
from trainport_service.routes.protocol import FILE_BODY, FILE_REPLY, NOT_STORED, FileName, Sha256
from trainport_service.routes.strict import StrictRoute

router = APIRouter(
    prefix="/v1/workers/calls/{call_id}",
    tags=["Worker protocol"],
    route_class=StrictRoute,
    responses=refusals({409: "`errand_ended`: the worker should end its process."}),
)

CallId = Annotated[str, Path(description="The worker call's id.")]


@router.get("/files/{name}", response_class=Response, responses=FILE_REPLY)
async def download_call_file(service: Service, call_id: CallId, name: FileName) -> Response:
    """Fetch the model or the rows."""
    path = service.calls.standing(call_id).folder / name
    if not path.is_file():
        raise Rejection(
            404, "not_found", f"The worker call has no {quoted(name)}. Use its own URLs."
        )
    return download(path.open("rb"), {})


@router.put("/result", status_code=204, responses=NOT_STORED, openapi_extra=FILE_BODY)
async def upload_call_result(
    service: Service, request: Request, call_id: CallId, sha256: Sha256
) -> None:
    """End a worker call with its result."""
    service.calls.standing(call_id)
    result = await service.store.storage.receive(request.stream(), sha256)
    try:
        service.calls.answer(call_id, result)
    except Rejection:
        service.store.storage.remove([result.file_id])
        raise


@router.post("/failure", status_code=204)
async def fail_call(service: Service, call_id: CallId, error: JobError) -> None:
    """End a worker call with an error. The code `invalid_input` blames the rows."""
    service.calls.answer(call_id, error)
