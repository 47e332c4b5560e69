"""The files that a job produced."""

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Header, Path, Query, Request, Response

from trainport.resources import Artifact, Page
from trainport.spec import Name
from trainport_service.access import CodePermit
from trainport_service.access.code import CODE_REFUSAL
from trainport_service.jobs import views
from trainport_service.jobs.results import EXPORTS, has_artifact
from trainport_service.routes.common import (
    BINARY,
    CALL_REFUSALS,
    MAX_PAGE,
    NO_SUCH_JOB,
    JobId,
    Limit,
    Service,
    refusals,
    stored_file,
    while_connected,
)
from trainport_service.routes.strict import StrictRoute
from trainport_service.worker_calls import trained

router = APIRouter(prefix="/v1/jobs/{job_id}/artifacts", tags=["Results"], route_class=StrictRoute)


@router.get("", responses=NO_SUCH_JOB)
async def list_artifacts(
    service: Service,
    job_id: JobId,
    after: Annotated[Name | None, Query(description="Only names that sort after this.")] = None,
    limit: Limit = MAX_PAGE,
) -> Page[Artifact]:
    """The job's files, by name."""
    return await service.read(views.artifacts, job_id, after or "", limit)


@router.get(
    "/{name:path}",
    response_class=Response,
    responses={
        200: {"description": "The file. Its `ETag` is its SHA-256.", "content": BINARY},
        206: {"description": "The `Range` that was asked for.", "content": BINARY},
        304: {"description": "The file still has the ETag that was given."},
        **refusals({404: "`not_found`: there is no such job, or it has no such file."}),
        **refusals({416: "`invalid_range`: the file ends before the `Range` begins."}),
        **CODE_REFUSAL,
        **CALL_REFUSALS,
    },
)
async def download_artifact(
    service: Service,
    permit: CodePermit,
    request: Request,
    job_id: JobId,
    name: Annotated[
        str, Path(description="Such as `model.safetensors`, or a script's `plots/loss.png`.")
    ],
    known: Annotated[
        str | None, Header(alias="If-None-Match", description="The ETag of a copy that you have.")
    ] = None,
) -> Response:
    """`model.safetensors` has the weights of the best epoch by validation loss, else of the last.

    `last.safetensors` has the last epoch's, and `model.json` describes the model. `model.onnx` is
    made at the first request, by a worker with the `onnx` extra, and kept until the weights change.
    So is a `huggingface` model's `huggingface.tar`, which `from_pretrained` loads once unpacked:
    the model with any adapter merged in, and its tokenizer. A language model has no `model.onnx`.
    """
    if name in EXPORTS and not await service.read(has_artifact, job_id, name):
        await permit.check_job(job_id)
        await while_connected(request, trained.export(service, job_id, name))
    row = await service.read(views.artifact, job_id, name)
    etag = {"ETag": f'"{row.sha256}"'}
    if known and etag["ETag"] in known:
        return Response(status_code=304, headers=etag)
    return await stored_file(service, request, row.file_id, etag | _disposition(row.name))


def _disposition(name: str) -> dict[str, str]:
    """A script chooses its files' names, so they may have any characters."""
    base = name.rpartition("/")[2]
    encoded = quote(base)
    filename = f'filename="{base}"' if encoded == base else f"filename*=UTF-8''{encoded}"
    return {"Content-Disposition": f"attachment; {filename}"}
