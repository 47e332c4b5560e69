"""The routes through which a worker serves warm models. `trainport.link` defines them."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from sqlmodel import Session
from starlette.requests import ClientDisconnect

from trainport.spec import Name
from trainport_service.access import WorkerKeyId
from trainport_service.cluster import workers
from trainport_service.errors import Rejection, quoted
from trainport_service.routes.common import (
    MAX_INTEGER,
    Service,
    download,
    file_for_worker,
    refusals,
)
from trainport_service.routes.progress import LIVE
from trainport_service.routes.protocol import FILE_REPLY
from trainport_service.routes.strict import StrictRoute
from trainport_service.signals import run_unless
from trainport_service.worker_calls.asking import shutting_down
from trainport_service.worker_calls.pending import Boot, boot_of

_LINES = "application/x-ndjson"
_BODY = {"content": {_LINES: {"schema": {"type": "string"}}}}

router = APIRouter(
    prefix="/v1/workers/links/{link_id}",
    tags=["Worker protocol"],
    route_class=StrictRoute,
    responses=refusals({409: "`link_ended`: the worker should sync, and open another."}),
)

LinkId = Annotated[str, Path(pattern="^[0-9a-f]{20}$", description="A random id of the link.")]


@router.get("/orders", response_class=StreamingResponse, responses={200: _BODY})
async def stream_orders(
    service: Service,
    key_id: WorkerKeyId,
    link_id: LinkId,
    name: Annotated[Name, Query(description="The worker's name.")],
    boot: Annotated[int, Query(ge=0, le=MAX_INTEGER, description="As in its last `sync`.")],
) -> Response:
    """Open a link, and hear which models to load and what they are asked."""
    known = await service.read(_online_boot, name, boot, key_id)
    if service.signals.closed:
        raise shutting_down()
    orders = service.serving.links.begin(link_id, known, key_id).orders()
    return StreamingResponse(orders, media_type=_LINES, headers=LIVE)


@router.post("/replies", status_code=204, openapi_extra={"requestBody": _BODY})
async def stream_replies(
    service: Service, key_id: WorkerKeyId, request: Request, link_id: LinkId
) -> Response:
    """Send the models' answers, in one body that lasts as long as the link, or in many."""
    link = service.serving.links.standing(link_id, key_id)
    listening = await run_unless(link.listen(request.stream()), link.closed.wait())
    with suppress(asyncio.CancelledError, ClientDisconnect):
        listening.result()
    return Response(
        status_code=204, headers={"Connection": "close"} if link.closed.is_set() else {}
    )


@router.get("/files/{exchange}/{sha256}", response_class=Response, responses=FILE_REPLY)
async def download_link_file(
    service: Service,
    key_id: WorkerKeyId,
    request: Request,
    link_id: LinkId,
    exchange: Annotated[int, Path(description="The id of the order that names the file.")],
    sha256: Annotated[str, Path(description="The file's hash.")],
) -> Response:
    """Fetch a model, or many rows."""
    source = service.serving.links.standing(link_id, key_id).file(exchange, sha256)
    if isinstance(source, str):
        return await file_for_worker(service, request, source)
    return download(source.open("rb"), {}, request)


def _online_boot(session: Session, name: str, boot: int, key_id: str | None) -> Boot:
    for row in workers.online(session):
        if (row.name, row.offer.boot, row.key_id) == (name, boot, key_id):
            return boot_of(row.offer)
    detail = f"No worker {quoted(name)} is online with this boot and this key. Sync first."
    raise Rejection(409, "link_ended", detail)
