"""Comparisons and sweeps."""

import hashlib
import json
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Body, Path, Query, Response
from fastapi.openapi.models import Example
from sqlmodel import Session

from trainport.groups import Comparison, ComparisonRequest, Sweep, SweepRequest, SweepSummary
from trainport.resources import AT_REST, JobStatus, Page
from trainport.spec import Name
from trainport_service.access import Caller
from trainport_service.access.code import CODE_REFUSAL
from trainport_service.access.identity import Identity
from trainport_service.groups import life, proposals, views
from trainport_service.jobs.admission import Admission
from trainport_service.jobs.inputs import needs_worker_check
from trainport_service.routes.common import (
    IdempotencyKey,
    Limit,
    Responses,
    Service,
    refusals,
    wait_query,
)
from trainport_service.routes.strict import StrictRoute
from trainport_service.runtime import Runtime
from trainport_service.tables.groups import GroupKind
from trainport_service.worker_calls import checks

router = APIRouter(prefix="/v1", tags=["Comparisons and sweeps"], route_class=StrictRoute)

Asked = TypeVar("Asked", ComparisonRequest, SweepRequest)
GroupId = Annotated[str, Path(description="Its id.")]
Status = Annotated[JobStatus | None, Query(description="Only those with this status.")]
Owner = Annotated[Name | None, Query(description="Only this owner's.")]
Wait = Annotated[float, wait_query("it has ended or paused")]

_JOB = {"model": "mlp", "dataset": {"name": "synthetic", "validation": 0.2}, "epochs": 9}
_COMPARISONS = {
    "default": Example(summary="One device, dp and ddp", value={"job": _JOB}),
    "scaling": Example(
        summary="One device against two",
        value={"job": _JOB, "variants": ["single", {"strategy": "ddp", "devices": 2}]},
    ),
}
_SWEEPS = {
    "grid": Example(
        summary="A grid of four",
        value={"job": _JOB, "parameters": {"optimizer.lr": [0.001, 0.01], "batch_size": [32, 128]}},
    ),
    "halving": Example(
        summary="A random search with successive halving",
        value={
            "job": _JOB,
            "parameters": {"optimizer.lr": {"min": 0.0001, "max": 0.1, "log": True}},
            "trials": 9,
            "halving": True,
        },
    ),
}
_REFUSED = CODE_REFUSAL | refusals(
    {
        422: "`invalid_request`, with the fields at fault; or `idempotency_key_reused`.",
        429: "`queue_full`.",
    }
)
_NOT_FOUND = refusals({404: "`not_found`: there is none with this id."})


def _after(kind: GroupKind) -> Any:
    pattern = f"^{life.PREFIXES[kind]}_[0-9a-f]{{20}}$"
    return Query(pattern=pattern, description="Only those older than the one with this id.")


def _in_use(kind: GroupKind) -> Responses:
    return _NOT_FOUND | refusals({409: f"`{kind}_active` or `job_active`: cancel that first."})


@router.post("/comparisons", status_code=201, response_model=Comparison, responses=_REFUSED)
async def submit_comparison(
    service: Service,
    admission: Admission,
    asked: Annotated[ComparisonRequest, Body(openapi_examples=_COMPARISONS)],
    key: IdempotencyKey = None,
) -> Response:
    """Time one job under several `parallel` settings, one after another, each alone on a worker."""
    return await _submit(service, admission, "comparison", proposals.comparison, asked, key)


@router.get("/comparisons")
async def list_comparisons(
    service: Service,
    status: Status = None,
    owner: Owner = None,
    after: Annotated[str | None, _after("comparison")] = None,
    limit: Limit = 100,
) -> Page[Comparison]:
    """The comparisons, newest first."""
    return await _list(service, "comparison", status=status, owner=owner, after=after, limit=limit)


@router.get("/comparisons/{comparison_id}", response_model=Comparison, responses=_NOT_FOUND)
async def get_comparison(service: Service, comparison_id: GroupId, wait: Wait = 0) -> Any:
    """How a comparison stands, with the figures so far."""
    return await _show(service, "comparison", comparison_id, wait)


@router.post("/comparisons/{comparison_id}/cancel", response_model=Comparison, responses=_NOT_FOUND)
async def cancel_comparison(service: Service, caller: Caller, comparison_id: GroupId) -> Any:
    """Cancel all its jobs that have not ended. It is `running` until they have stopped."""
    await _change(service, caller, life.cancel, "comparison", comparison_id)
    return await _show(service, "comparison", comparison_id)


@router.delete("/comparisons/{comparison_id}", status_code=204, responses=_in_use("comparison"))
async def delete_comparison(service: Service, caller: Caller, comparison_id: GroupId) -> None:
    """Remove an ended comparison for good, with its jobs and their files."""
    await _change(service, caller, life.delete, "comparison", comparison_id)


@router.post("/sweeps", status_code=201, response_model=Sweep, responses=_REFUSED)
async def submit_sweep(
    service: Service,
    admission: Admission,
    asked: Annotated[SweepRequest, Body(openapi_examples=_SWEEPS)],
    key: IdempotencyKey = None,
) -> Response:
    """Search a job's fields for the best metric. All trials are made at once, as paused jobs."""
    return await _submit(service, admission, "sweep", proposals.sweep, asked, key)


@router.get("/sweeps")
async def list_sweeps(
    service: Service,
    status: Status = None,
    owner: Owner = None,
    after: Annotated[str | None, _after("sweep")] = None,
    limit: Limit = 100,
) -> Page[SweepSummary]:
    """The sweeps, newest first, without their trials."""
    return await _list(service, "sweep", status=status, owner=owner, after=after, limit=limit)


@router.get("/sweeps/{sweep_id}", response_model=Sweep, responses=_NOT_FOUND)
async def get_sweep(service: Service, sweep_id: GroupId, wait: Wait = 0) -> Any:
    """How a sweep stands, with all its trials and the best so far."""
    return await _show(service, "sweep", sweep_id, wait)


@router.post("/sweeps/{sweep_id}/cancel", response_model=Sweep, responses=_NOT_FOUND)
async def cancel_sweep(service: Service, caller: Caller, sweep_id: GroupId) -> Any:
    """Cancel all its trials that have not ended. It is `running` until they have stopped."""
    await _change(service, caller, life.cancel, "sweep", sweep_id)
    return await _show(service, "sweep", sweep_id)


@router.delete("/sweeps/{sweep_id}", status_code=204, responses=_in_use("sweep"))
async def delete_sweep(service: Service, caller: Caller, sweep_id: GroupId) -> None:
    """Remove an ended sweep for good, with its jobs and their files, the best one's too."""
    await _change(service, caller, life.delete, "sweep", sweep_id)


async def _submit(
    service: Runtime,
    admission: Admission,
    kind: GroupKind,
    propose: Callable[[Session, Asked, proposals.Admit], proposals.Proposal],
    asked: Asked,
    key: str | None,
) -> Response:
    caller = admission.caller
    # Without the defaults, so that a field added by a later release changes no stored digest.
    body = json.dumps(asked.model_dump(exclude_defaults=True), sort_keys=True, default=str)
    digest = hashlib.sha256(body.encode()).hexdigest()
    # A repeat is answered before the check, as the dataset may be gone by now.
    group_id = key and await service.read(life.created_before, kind, caller.owner, key, digest)
    if not group_id:
        proposal = await service.read(propose, asked, admission.check)
        group_id = await service.write(
            life.create, kind, caller.owner, proposal, key, digest, by_admin=caller.is_admin
        )
        if any(needs_worker_check(member.checked.spec) for member in proposal.members):
            service.signals.wake([checks.CHECKS])
    shown = await _show(service, kind, group_id)
    location = {"Location": f"/v1/{kind}s/{group_id}"}
    return Response(shown.model_dump_json(), 201, location, "application/json")


async def _list(service: Runtime, kind: GroupKind, **filters: Any) -> Page[Any]:
    return await service.read(views.groups, service.store.outlook, kind, **filters)


async def _show(
    service: Runtime, kind: GroupKind, group_id: str, wait: float = 0
) -> Comparison | Sweep:
    def read() -> Awaitable[Comparison | Sweep]:
        return service.read(views.group, service.store.outlook, kind, group_id)

    return await service.long_poll(
        ("status", group_id), wait, read, until=lambda group: group.status in AT_REST
    )


async def _change(
    service: Runtime, caller: Identity, action: Callable[..., None], kind: GroupKind, group_id: str
) -> None:
    group = await service.read(life.find, kind, group_id)
    caller.require_owner(group.owner, group_id)
    await service.write(action, kind, group_id)
