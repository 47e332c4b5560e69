"""The routes through which a worker does an errand. `trainport.protocol` defines them."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from service.errors import Rejection, quoted
from service.routes.common import Service, download, refusals
from service.routes.protocol import FILE_BODY, FILE_REPLY, NOT_STORED, FileName, Sha256
from service.routes.strict import StrictRoute
from trainport.resources import JobError

router = APIRouter(
    prefix="/v1/workers/errands/{errand_id}",
    tags=["Worker protocol"],
    route_class=StrictRoute,
    responses=refusals({409: "`errand_ended`: the worker should end its process."}),
)

ErrandId = Annotated[str, Path(description="The errand's id.")]


@router.get("/files/{name}", response_class=Response, responses=FILE_REPLY)
async def download_errand_file(service: Service, errand_id: ErrandId, name: FileName) -> Response:
    """Fetch the model or the rows."""
    path = service.errands.standing(errand_id).folder / name
    if not path.is_file():
        raise Rejection(404, "not_found", f"The errand has no {quoted(name)}. Use its own URLs.")
    return download(path.open("rb"), {})


@router.put("/result", status_code=204, responses=NOT_STORED, openapi_extra=FILE_BODY)
async def upload_errand_result(
    service: Service, request: Request, errand_id: ErrandId, sha256: Sha256
) -> None:
    """End an errand with its result."""
    service.errands.standing(errand_id)
    result = await service.store.storage.receive(request.stream(), sha256)
    try:
        service.errands.answer(errand_id, result)
    except Rejection:
        service.store.storage.remove([result.file_id])
        raise


@router.post("/failure", status_code=204)
async def fail_errand(service: Service, errand_id: ErrandId, error: JobError) -> None:
    """End an errand with an error. The code `invalid_input` blames the rows."""
    service.errands.answer(errand_id, error)
