"""What those who run the service call."""

import time
from datetime import UTC, datetime, timedelta

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from trainport.operations import Pruned, PruneRequest
from trainport_service.access import Admin
from trainport_service.jobs import pruning
from trainport_service.routes.common import Service
from trainport_service.routes.strict import StrictRoute

PRUNE_SECONDS = 5

router = APIRouter(tags=["Cluster"], route_class=StrictRoute)


@router.get("/metrics", response_class=PlainTextResponse)
async def get_prometheus_metrics(service: Service, request: Request) -> Response:
    """Jobs, workers, requests, webhooks and free disk, in Prometheus's text format."""
    text = await service.read(request.app.state.metrics.render, service.store)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


@router.post("/v1/prune")
async def prune_jobs(service: Service, _: Admin, request: PruneRequest) -> Pruned:
    """Delete the jobs that ended long ago, with their files. Only for admins.

    A call works for some seconds; repeat it while `has_more` is true. Datasets stay, and so does
    a job whose webhook is still pending. A comparison or a sweep goes with its jobs, once it is
    itself that old.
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
