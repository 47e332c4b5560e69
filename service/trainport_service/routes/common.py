"""What several routes share."""

import re
from collections.abc import Coroutine, Iterator
from typing import Annotated, Any, BinaryIO

from fastapi import Depends, Header, Path, Query, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse
from starlette.requests import ClientDisconnect

from trainport.protocol import MAX_CALL_SECONDS
from trainport.spec import Name
from trainport_service.data.limiter import MAX_UNDER_WAY
from trainport_service.database.store import Result
from trainport_service.errors import Rejection
from trainport_service.ingest.limits import MAX_BYTES
from trainport_service.jobs import views
from trainport_service.runtime import Runtime
from trainport_service.signals import run_unless
from trainport_service.storage import BLOCK_BYTES
from trainport_service.web.problems import MEDIA_TYPE

MAX_PAGE = 1000
MAX_INTEGER = 2**63 - 1
NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}

Responses = dict[int | str, dict[str, Any]]


async def _runtime(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


Service = Annotated[Runtime, Depends(_runtime)]
JobId = Annotated[str, Path(description="The job's id.")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE, description="The most items in the page.")]
IdempotencyKey = Annotated[
    Name | None,
    Header(
        alias="Idempotency-Key",
        description="Any text of your own. The same key with the same body returns what the first "
        "call made, so the call is safe to repeat.",
    ),
]


async def _existing_job(service: Service, job_id: JobId) -> str:
    await service.glance(views.require_job, job_id)
    return job_id


ExistingJobId = Annotated[str, Depends(_existing_job)]
"""For routes that stream, and so cannot refuse once they run."""


def wait_query(until: str) -> Any:
    description = f"Hold the reply for up to this many seconds, until {until}."
    return Query(ge=0, le=60, allow_inf_nan=False, description=description)


def refusals(descriptions: dict[int | str, str]) -> Responses:
    """Documents the problems that a route answers with."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {
        status: {"description": text, "content": content} for status, text in descriptions.items()
    }


NO_SUCH_JOB = refusals({404: "`not_found`: there is no such job."})
UPLOAD_REFUSALS = refusals(
    {
        400: "`invalid_form` or `invalid_json`: the body is malformed or cut short.",
        413: f"`too_large`: a file may have {MAX_BYTES // 2**30} GiB.",
        507: "`disk_full`: nothing was stored.",
    }
)
CALL_REFUSALS = refusals(
    {
        409: "`no_model`: the job has no weights yet.",
        429: f"`busy`: {MAX_UNDER_WAY} like it are under way. Send it again after `Retry-After`.",
        502: "`errand_failed`, with the worker's words.",
        503: "`no_worker`: none is online that has what this needs.",
        504: f"`errand_timeout`: it took more than {MAX_CALL_SECONDS} seconds, or a merge's time.",
    }
)
BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


def download(
    file: BinaryIO, headers: dict[str, str], request: Request | None = None
) -> StreamingResponse:
    """Send a file that is already open, so that replacing it meanwhile does no harm."""
    size = file.seek(0, 2)
    wanted = _range(request, size, headers.get("ETag")) if request else None
    if wanted is not None and not wanted:
        file.close()
        raise Rejection(
            416, "invalid_range", f"The file has {size:,} bytes. Ask for some of those."
        )
    span = wanted or range(size)
    file.seek(span.start)

    def blocks() -> Iterator[bytes]:
        with file:
            for start in span[::BLOCK_BYTES]:
                yield file.read(min(BLOCK_BYTES, span.stop - start))

    headers = headers | NO_SNIFFING | {"Content-Length": str(len(span))}
    if request:
        headers["Accept-Ranges"] = "bytes"
    if wanted:
        headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
    status = 206 if wanted else 200
    return StreamingResponse(blocks(), status, headers, media_type="application/octet-stream")


def _range(request: Request, size: int, etag: str | None) -> range | None:
    """One range from a given start. For any other kind, HTTP allows the whole file as an answer."""
    asked = re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{0,18})", request.headers.get("Range", ""))
    if not asked or request.headers.get("If-Range", etag) != etag:
        return None
    return range(int(asked[1]), min(int(asked[2] or size) + 1, size))


async def stored_file(
    service: Runtime, request: Request, file_id: str, headers: dict[str, str]
) -> StreamingResponse:
    """Through the service even from a bucket, which a user need not be able to reach."""
    storage = service.store.storage
    file = await storage.call(storage.open, file_id) if storage.bucket else storage.open(file_id)
    return download(file, headers, request)


async def file_for_worker(service: Runtime, request: Request, file_id: str) -> Response:
    storage = service.store.storage
    if storage.bucket:
        return RedirectResponse(await storage.call(storage.bucket.signed_url, file_id))
    return download(storage.open(file_id), {}, request)


async def while_connected(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Cancel `work` if the caller hangs up. Any body must have been read."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task = await run_unless(work, hang_up())
    if task.cancelled():
        raise ClientDisconnect
    return task.result()
