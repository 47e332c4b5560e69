"""The files that a job produced."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Header, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from sqlmodel import Session, col, select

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
    NO_SNIFFING,
    NO_SUCH_JOB,
    JobId,
    Limit,
    Service,
    refusals,
    stored_file,
    while_connected,
)
from trainport_service.routes.strict import StrictRoute
from trainport_service.storage import BLOCK_BYTES, Storage
from trainport_service.tables import ArtifactRow
from trainport_service.worker_calls import trained

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["Results"], route_class=StrictRoute)


@router.get("/artifacts", responses=NO_SUCH_JOB)
async def list_artifacts(
    service: Service,
    job_id: JobId,
    after: Annotated[Name | None, Query(description="Only names that sort after this.")] = None,
    limit: Limit = MAX_PAGE,
) -> Page[Artifact]:
    """The job's files, by name."""
    return await service.read(views.artifacts, job_id, after or "", limit)


@router.get(
    "/artifacts.zip",
    response_class=Response,
    responses={200: {"description": "The zip, made as it is sent.", "content": BINARY}}
    | NO_SUCH_JOB,
)
async def download_artifacts(service: Service, job_id: JobId) -> Response:
    """All the job's files in one zip, which is not compressed."""

    def find(session: Session) -> Sequence[ArtifactRow]:
        views.require_job(session, job_id)
        query = select(ArtifactRow).where(ArtifactRow.job_id == job_id)
        return session.exec(query.order_by(col(ArtifactRow.name))).all()

    blocks = _zipped(service.store.storage, await service.read(find))
    headers = _disposition(f"{job_id}.zip") | NO_SNIFFING
    return StreamingResponse(blocks, headers=headers, media_type="application/octet-stream")


@router.get(
    "/artifacts/{name:path}",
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


class _Unsent(io.BytesIO):
    """What has been written since the last `take`. A zip that cannot seek never goes back."""

    def tell(self) -> int:
        raise OSError

    def take(self) -> bytes:
        content = self.getvalue()
        self.truncate(self.seek(0))
        return content


def _zipped(storage: Storage, rows: Sequence[ArtifactRow]) -> Iterator[bytes]:
    unsent, unsent_bytes = _Unsent(), 0
    with zipfile.ZipFile(unsent, "w") as archive:
        for row in rows:
            member = zipfile.ZipInfo(row.name, row.created_at.timetuple()[:6])
            member.file_size, member.external_attr = row.size_bytes, 0o100644 << 16
            with storage.open(row.file_id) as file, archive.open(member, "w") as packed:
                while block := file.read(BLOCK_BYTES):
                    if (unsent_bytes := unsent_bytes + packed.write(block)) >= BLOCK_BYTES:
                        yield unsent.take()
                        unsent_bytes = 0
    yield unsent.take()


def _disposition(name: str) -> dict[str, str]:
    """A script chooses its files' names, so they may have any characters."""
    base = name.rpartition("/")[2]
    encoded = quote(base)
    filename = f'filename="{base}"' if encoded == base else f"filename*=UTF-8''{encoded}"
    return {"Content-Disposition": f"attachment; {filename}"}
