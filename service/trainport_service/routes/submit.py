"""Submitting a job."""

from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response

from trainport.resources import DryRun, Job
from trainport.script_spec import AnyJob, ScriptJobSpec
from trainport_service import queue
from trainport_service.access import Caller
from trainport_service.access.code import CODE_REFUSAL
from trainport_service.jobs import inputs, views
from trainport_service.jobs.admission import Admission
from trainport_service.routes.common import IdempotencyKey, Service, refusals, while_connected
from trainport_service.routes.strict import StrictRoute
from trainport_service.web.openapi import JOB_EXAMPLES
from trainport_service.worker_calls import checks, estimates

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"], route_class=StrictRoute)


@router.post(
    "",
    status_code=201,
    response_model=Job,
    response_description="The job. `Location` has its path.",
    responses={200: {"model": DryRun, "description": "A dry run found nothing wrong."}}
    | CODE_REFUSAL
    | refusals(
        {
            422: "`invalid_request`, with the fields at fault; `idempotency_key_reused`; or from a "
            "dry run, `invalid_model`, `invalid_data` or `user_code`.",
            429: f"`queue_full`: {queue.MAX_QUEUED_JOBS:,} jobs are queued.",
        }
    ),
)
async def submit_job(
    service: Service,
    request: Request,
    caller: Caller,
    admission: Admission,
    submitted: Annotated[AnyJob, Body(openapi_examples=JOB_EXAMPLES)],
    dry_run: Annotated[
        bool,
        Query(
            description="Check the job and fill in its defaults, but queue nothing. A worker tries "
            "a custom model, loss or dataset on one small batch, and shows in `preview` which of "
            "a language model's tokens are scored. `memory` is an estimate of each device's peak."
        ),
    ] = False,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Queue a job. It starts at once if devices are free; if not, `status_reason` says why."""
    admission.permit.check_submit(submitted)
    owner, key = caller.owner, idempotency_key
    if isinstance(submitted, ScriptJobSpec):
        submitted = await service.read(inputs.with_hidden_env, owner, submitted, key)
    if dry_run:
        checked = await service.read(admission.check_any, submitted)
        shown = await while_connected(request, checks.dry_run(service, checked))
        return Response(shown.model_dump_json(), media_type="application/json")
    # A repeat is answered before the check, as the job's dataset may be gone by now.
    job_id = key and await service.glance(queue.submitted_before, owner, submitted, key)
    if not job_id:
        checked = await service.read(admission.check_any, submitted)
        job_id = await service.write_in_batch(
            queue.submit,
            owner,
            submitted,
            checked.spec,
            key,
            checked.warnings,
            by_admin=caller.is_admin,
            guessed_bytes=estimates.informed_guess(service, checked.spec),
        )
        if inputs.needs_worker_check(checked.spec):
            service.signals.wake([checks.CHECKS])
    job = await service.glance(views.job, service.store.outlook, job_id)
    location = {"Location": f"{router.prefix}/{job_id}"}
    return Response(job.model_dump_json(), 201, location, "application/json")
