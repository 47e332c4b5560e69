"""How a job's webhook stands, and the secret that it is signed with."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from trainport.operations import Delivery, WebhookSecret
from trainport.resources import Page
from trainport_service.access import Caller
from trainport_service.database.pages import page
from trainport_service.routes.common import MAX_INTEGER, NO_SUCH_JOB, ExistingJobId, Limit, Service
from trainport_service.routes.strict import StrictRoute
from trainport_service.webhooks import deliveries, signing

router = APIRouter(prefix="/v1", tags=["Jobs"], route_class=StrictRoute)


@router.get("/jobs/{job_id}/webhooks", responses=NO_SUCH_JOB)
async def list_webhook_deliveries(
    service: Service,
    job_id: ExistingJobId,
    after: Annotated[
        int, Query(ge=0, le=MAX_INTEGER, description="Begin after the one with this `event_id`.")
    ] = 0,
    limit: Limit = 100,
) -> Page[Delivery]:
    """The calls to the job's `webhook`: one for each time that it has ended, oldest first."""
    return page(await service.read(deliveries.of_job, job_id, after, limit + 1), limit)


@router.get("/webhook-secret")
async def get_webhook_secret(service: Service, caller: Caller, reply: Response) -> WebhookSecret:
    """The secret with which the webhooks of your jobs are signed."""
    reply.headers["Cache-Control"] = "no-store"
    return await service.write(signing.secret, caller.owner)


@router.post("/webhook-secret/rotate")
async def rotate_webhook_secret(service: Service, caller: Caller) -> WebhookSecret:
    """Replace your secret. For a day, calls are signed with the one before it as well."""
    return await service.write(signing.rotate, caller.owner)
