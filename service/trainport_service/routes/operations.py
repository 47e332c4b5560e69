"""The service itself: who calls it, its health, its metrics and its upkeep."""

import time
from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from sqlmodel import select

from trainport.operations import Me, Pruned, PruneRequest
from trainport.resources import Health
from trainport.version import __version__
from trainport_service.access import Admin, Caller
from trainport_service.errors import HOW_TO_FREE_SPACE, Rejection
from trainport_service.jobs import pruning
from trainport_service.routes.common import Service, refusals
from trainport_service.routes.strict import StrictRoute
from trainport_service.scheduling.quotas import quotas
from trainport_service.serving import views
from trainport_service.tables import InstallationRow
from trainport_service.web.metrics import of_serving

PRUNE_SECONDS = 5

router = APIRouter(tags=["Cluster"], route_class=StrictRoute)


@router.get("/v1/me")
async def get_me(service: Service, caller: Caller) -> Me:
    """Who you are to this service, and what you may do."""
    limits = await service.read(lambda session: quotas(session.connection()))
    return Me(
        owner=caller.owner,
        role=caller.role,
        allow_code=caller.allow_code and service.settings.allow_code,
        max_devices=limits.get(caller.owner),
    )


@router.get(
    "/healthz",
    responses=refusals(
        {503: "`database_unavailable`.", 507: "`disk_full`: only reading and deleting work."}
    ),
)
async def check_health(
    service: Service,
    live: Annotated[
        bool,
        Query(
            description="Only ask whether the process answers. This is for a check that restarts "
            "the service or takes its traffic away, since neither frees a disk."
        ),
    ] = False,
) -> Health:
    """Answers with 200 when the database answers and the disk has room."""
    if not live:
        await service.read(lambda session: session.exec(select(InstallationRow.id)).one())
        if service.store.is_disk_full():
            raise Rejection(507, "disk_full", f"The service's disk is full. {HOW_TO_FREE_SPACE}")
    return Health(version=__version__)


@router.get("/metrics", response_class=PlainTextResponse)
async def get_prometheus_metrics(service: Service, request: Request) -> Response:
    """Jobs, workers, endpoints, requests, webhooks, MLflow and the disk, in Prometheus's format."""
    served = of_serving(service.serving, await views.endpoints(service))
    for source in request.app.state.metrics.sources:
        served += source()
    text = await service.read(request.app.state.metrics.render, service.store, served)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


@router.post("/v1/prune")
async def prune_jobs(service: Service, _: Admin, request: PruneRequest) -> Pruned:
    """Delete the jobs that ended long ago, with their files. Only for admins.

    A call works for some seconds; repeat it while `has_more` is true. Datasets stay, and so does
    a job that an endpoint keeps or whose webhook is still pending. A comparison or a sweep goes
    with its jobs, once it is itself that old.
    """
    before = datetime.now(UTC) - timedelta(seconds=request.older_than_seconds)
    if request.dry_run:
        return await service.read(pruning.survey, before)
    deadline = time.monotonic() + PRUNE_SECONDS
    jobs, size_bytes, last = 0, 0, ""
    while batch := await service.read(pruning.next_batch, before, last):
        if jobs and (time.monotonic() > deadline or service.signals.closed):
            break
        done, last = await service.write(pruning.delete, before, batch)
        jobs, size_bytes = jobs + done.jobs, size_bytes + done.size_bytes
    await service.write(pruning.delete_emptied_groups, before)
    return Pruned(jobs=jobs, size_bytes=size_bytes, has_more=bool(batch))
