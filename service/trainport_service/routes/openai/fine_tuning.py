"""Fine-tuning jobs."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Path, Query, Request, Response

from trainport.refusal import Refusal
from trainport.resources import AT_REST
from trainport.spec import ResumeRequest
from trainport_service import queue
from trainport_service.access import Caller, CodePermit
from trainport_service.database.change import Change
from trainport_service.jobs.admission import Admission
from trainport_service.openai_protocol import files, results, specs, tunings
from trainport_service.openai_protocol.replies import (
    FineTuningCheckpoint,
    FineTuningEvent,
    FineTuningJob,
    OpenAIList,
)
from trainport_service.openai_protocol.requests import FineTuningRequest
from trainport_service.routes.common import Limit, Service, while_connected
from trainport_service.routes.openai.common import MayRepeat, once_read
from trainport_service.routes.strict import StrictRoute
from trainport_service.runtime import Runtime
from trainport_service.tables import FineTuningRow
from trainport_service.worker_calls import checks, estimates

STOPPING_SECONDS = 20
MAX_JOBS_LISTED = 100


class _FilteredRoute(StrictRoute):
    """Takes `metadata[KEY]=VALUE`, whose names no route can declare, out of the query."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_filtered(request: Request) -> Response:
            labels, others = {}, []
            for name, value in request.query_params.multi_items():
                if name.startswith("metadata[") and name.endswith("]"):
                    labels[name.removeprefix("metadata[")[:-1]] = value
                else:
                    others.append((name, value))
            request.scope.update(query_string=urlencode(others).encode(), labels=labels)
            return await handle(Request(request.scope, request.receive))

        return handle_filtered


router = APIRouter(prefix="/fine_tuning/jobs", route_class=StrictRoute)


async def _tuning(
    service: Service, job_id: Annotated[str, Path(description="The job's id.")]
) -> FineTuningRow:
    return await service.read(tunings.find, job_id)


Tuning = Annotated[FineTuningRow, Depends(_tuning)]


async def _own_id(service: Service, caller: Caller, tuning: Tuning) -> str:
    caller.require_owner((await _show(service, tuning.job_id)).organization_id, tuning.job_id)
    return tuning.job_id


OwnId = Annotated[str, Depends(_own_id)]


@router.post("")
async def create_fine_tuning_job(
    service: Service,
    request: Request,
    caller: Caller,
    admission: Admission,
    repeat: MayRepeat,
    asked: FineTuningRequest,
) -> FineTuningJob:
    """Queue an ordinary job that tunes a language model."""
    owner, sha256 = caller.owner, tunings.digest(caller.owner, asked.checked())

    def submit(change: Change, job: specs.Translated, guessed_bytes: int | None) -> str:
        # Again, as an earlier try may have been under way.
        if earlier := tunings.made_before(change.session, owner, sha256, repeat):
            return earlier
        spec, warnings = job.checked.spec, job.checked.warnings
        job_id = queue.submit(
            change,
            owner,
            job.submitted,
            spec,
            repeat.key,
            warnings,
            by_admin=caller.is_admin,
            guessed_bytes=guessed_bytes,
        )
        row = FineTuningRow(
            job_id=job_id,
            request_sha256=sha256,
            fine_tuned_model=tunings.model_name(spec.model.repo or "", owner, asked.suffix, job_id),
            learning_rate_multiplier=job.multiplier,
            labels=asked.metadata,
            **asked.model_dump(include={"model", "training_file", "validation_file"}),
        )
        change.session.add(row)
        return job_id

    # A repeat is answered before the check, as its files may be gone by now.
    job_id = await service.read(tunings.made_before, owner, sha256, repeat)
    if not job_id:
        for field in ("training_file", "validation_file"):
            if given := getattr(asked, field):
                dataset_id = await service.read(files.dataset_of, field, given)
                await while_connected(request, once_read(service, dataset_id))
        job = await service.read(specs.translate, asked, admission.check)
        job_id = await service.write(
            submit, job, estimates.informed_guess(service, job.checked.spec)
        )
        service.signals.wake([checks.CHECKS])
    return await _show(service, job_id)


async def list_fine_tuning_jobs(
    service: Service,
    request: Request,
    after: Annotated[
        str | None, Query(pattern="^job_[0-9a-f]{20}$", description="Only those older than this.")
    ] = None,
    limit: Limit = 20,
    metadata: Annotated[
        str | None,
        Query(
            pattern="^null$",
            description="`null` for the jobs with no metadata. To filter by it, give "
            "`metadata[KEY]=VALUE`.",
        ),
    ] = None,
) -> OpenAIList[FineTuningJob]:
    """The jobs that came through this protocol, newest first, at most 100 to a page."""
    labels, limit = request.scope["labels"], min(limit, MAX_JOBS_LISTED)
    if metadata and labels:
        raise Refusal("metadata", "No job has both no metadata and some. Give one filter.")
    outlook, wanted = service.store.outlook, None if metadata else labels
    found = await service.read(tunings.listed, outlook, after, limit + 1, wanted)
    return OpenAIList[FineTuningJob].of(found, limit)


router.add_api_route("", list_fine_tuning_jobs, route_class_override=_FilteredRoute)


@router.get("/{job_id}")
async def get_fine_tuning_job(service: Service, tuning: Tuning) -> FineTuningJob:
    """How a job stands."""
    return await _show(service, tuning.job_id)


@router.post("/{job_id}/cancel")
async def cancel_fine_tuning_job(service: Service, job_id: OwnId) -> FineTuningJob:
    """End a job. The reply waits up to 20 seconds for its worker to stop it."""
    await service.write(queue.cancel, job_id)
    return await _once_stopped(service, job_id)


@router.post("/{job_id}/pause")
async def pause_fine_tuning_job(service: Service, job_id: OwnId) -> FineTuningJob:
    """Free a job's devices. It shows as `queued`, with `trainport.status` as `paused`."""
    await service.write(queue.pause, job_id)
    return await _once_stopped(service, job_id)


@router.post("/{job_id}/resume")
async def resume_fine_tuning_job(
    service: Service, permit: CodePermit, job_id: OwnId
) -> FineTuningJob:
    """Queue a paused, cancelled or failed job again, to go on from where it stopped."""
    await permit.check_job(job_id)
    await service.write(queue.resume, job_id, ResumeRequest())
    return await _show(service, job_id)


@router.get("/{job_id}/events")
async def list_fine_tuning_events(
    service: Service,
    tuning: Tuning,
    after: Annotated[
        str | None,
        Query(
            pattern="^ftevent_[0-9a-f]{20}_[0-9]{1,18}$", description="Only those older than this."
        ),
    ] = None,
    limit: Limit = 20,
) -> OpenAIList[FineTuningEvent]:
    """The job's events, newest first."""
    found = await service.read(results.newest_events, tuning, after, limit + 1)
    return OpenAIList[FineTuningEvent].of(found, limit)


@router.get("/{job_id}/checkpoints")
async def list_fine_tuning_checkpoints(
    service: Service,
    tuning: Tuning,
    after: Annotated[str | None, Query(description="Only those that follow this one.")] = None,
    limit: Limit = 10,
) -> OpenAIList[FineTuningCheckpoint]:
    """The one set of weights that a job which has stopped keeps: its best, or else its last."""
    found = [] if after else await service.read(results.checkpoints, tuning)
    return OpenAIList[FineTuningCheckpoint].of(found, limit)


async def _show(service: Runtime, job_id: str) -> FineTuningJob:
    return await service.read(tunings.show, service.store.outlook, job_id)


async def _once_stopped(service: Runtime, job_id: str) -> FineTuningJob:
    return await service.long_poll(
        ("status", job_id),
        STOPPING_SECONDS,
        lambda: _show(service, job_id),
        until=lambda job: job.trainport.status in AT_REST,
    )
