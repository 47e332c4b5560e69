"""Finding and steering jobs."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query

from trainport.job_order import JobOrder
from trainport.resources import AT_REST, Job, JobStatus, Page
from trainport.spec import Name, ResumeRequest
from trainport_service import queue
from trainport_service.access import CodePermit, OwnJobId
from trainport_service.jobs import views
from trainport_service.routes.common import NO_SUCH_JOB, JobId, Limit, Service, refusals, wait_query
from trainport_service.routes.strict import StrictRoute
from trainport_service.runtime import Runtime
from trainport_service.scheduling import quotas
from trainport_service.web.openapi import RESUME_EXAMPLES

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"], route_class=StrictRoute)


@router.get("")
async def list_jobs(
    service: Service,
    status: Annotated[JobStatus | None, Query(description="Only jobs with this status.")] = None,
    owner: Annotated[Name | None, Query(description="Only this owner's jobs.")] = None,
    tag: Annotated[Name | None, Query(description="Only jobs with this tag.")] = None,
    group_id: Annotated[
        Name | None, Query(description="Only the jobs of this comparison or sweep.")
    ] = None,
    ended: Annotated[
        bool | None, Query(description="Only jobs that have ended, or only those that have not.")
    ] = None,
    q: Annotated[
        str | None,
        Query(
            max_length=200,
            description="Only jobs with this text in their name or id, in any letter case.",
        ),
    ] = None,
    sort: Annotated[
        JobOrder,
        Query(
            description="The order, which a minus reverses. `loss` is the latest and `val_loss` "
            "the best; jobs without a value come last. `queue` puts each owner's next job first."
        ),
    ] = "-created_at",
    after: Annotated[
        str | None,
        Query(pattern="^job_[0-9a-f]{20}$", description="Only jobs after the one with this id."),
    ] = None,
    limit: Limit = 100,
) -> Page[Job]:
    """The jobs, by default newest first."""
    listed = partial(
        views.jobs,
        status=status,
        ended=ended,
        owner=owner,
        tag=tag,
        group_id=group_id,
        q=q,
        sort=sort,
        after=after,
        limit=limit,
    )
    return await service.read(listed, service.store.outlook)


@router.get("/{job_id}", responses=NO_SUCH_JOB)
async def get_job(
    service: Service,
    job_id: JobId,
    wait: Annotated[float, wait_query("the job has ended or paused")] = 0,
) -> Job:
    """How a job stands, with its latest losses."""
    return await service.long_poll(
        ("status", job_id),
        wait,
        lambda: _show(service, job_id),
        until=lambda job: job.status in AT_REST,
    )


@router.get("/{job_id}/spec", responses=NO_SUCH_JOB)
async def get_submitted_spec(service: Service, job_id: JobId) -> dict[str, Any]:
    """The spec as it was submitted, with no default filled in: the one to edit and send again.

    The job's own `spec` repeats the run, but holds defaults that suit only its other fields.
    """
    return await service.glance(views.submitted_spec, job_id)


@router.post("/{job_id}/cancel", responses=NO_SUCH_JOB)
async def cancel_job(service: Service, job_id: OwnJobId) -> Job:
    """End a job. A running one stays `running` until its worker has stopped it, with a checkpoint.

    A job that has already ended is left as it is.
    """
    await service.write(queue.cancel, job_id)
    return await _show(service, job_id)


@router.post("/{job_id}/pause", responses=NO_SUCH_JOB)
async def pause_job(service: Service, job_id: OwnJobId) -> Job:
    """Free a job's devices until it is resumed.

    A running job stays `running` until its worker has stored a checkpoint. One that has ended, or
    is being cancelled, is left as it is.
    """
    await service.write(queue.pause, job_id)
    return await _show(service, job_id)


@router.post(
    "/{job_id}/resume",
    responses=NO_SUCH_JOB
    | refusals({409: "`job_active`: pause the job before changing it; or `input_deleted`."}),
)
async def resume_job(
    service: Service,
    permit: CodePermit,
    job_id: OwnJobId,
    changes: Annotated[ResumeRequest | None, Body(openapi_examples=RESUME_EXAMPLES)] = None,
) -> Job:
    """Queue a paused or ended job again, to go on from its newest checkpoint.

    `max_attempts` and `timeout_seconds` count anew. A job that succeeded goes on only when given
    more of what ended it: `epochs` or `max_steps`. For a running job, this withdraws a pause that
    is still pending.
    """
    await permit.check_job(job_id)
    if changes and changes.parallel:
        owner = (await _show(service, job_id)).owner
        await service.read(quotas.require_room, owner, changes.parallel)
    await service.write(queue.resume, job_id, changes or ResumeRequest())
    return await _show(service, job_id)


@router.delete(
    "/{job_id}",
    status_code=204,
    responses=NO_SUCH_JOB
    | refusals({409: "`job_active`: cancel the job first. `in_use`: an endpoint keeps it."}),
)
async def delete_job(service: Service, job_id: OwnJobId) -> None:
    """Remove an ended job for good, with its events, logs, checkpoints and artifacts."""
    await service.write(queue.delete, job_id)


async def _show(service: Runtime, job_id: str) -> Job:
    return await service.glance(views.job, service.store.outlook, job_id)
