"""Changes what an endpoint serves. A version is warm before any request goes to it."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

from sqlmodel import Session

from trainport.endpoints import EndpointSpec
from trainport_service.access.code import Permit
from trainport_service.access.identity import Identity
from trainport_service.errors import Rejection, no_such
from trainport_service.runtime import Runtime
from trainport_service.serving import records, replicas, targets
from trainport_service.serving.state import Deployment, Target
from trainport_service.tables import JobRow


async def put(service: Runtime, caller: Identity, name: str, spec: EndpointSpec) -> bool:
    """Whether the endpoint is new."""
    async with service.serving.lock(name):
        earlier = await service.read(records.find_or_room, name)
        if earlier:
            caller.require_owner(earlier.owner, f"The endpoint {name}")
        await service.read(_require_own_job, caller, name, spec.job)
        await Permit(service, caller).check_job(spec.job)
        target = await targets.of_job(service, spec.job)
        settings = {
            key: getattr(spec if key in spec.model_fields_set or not earlier else earlier, key)
            for key in ("devices", "idle_seconds")
        }
        version = await service.read(records.version_for, name, target)
        deployment = Deployment(name, (earlier or caller).owner, version, **settings)
        await _switch(service, name, replace(target, endpoint=deployment), may_wait=not earlier)
        return not earlier


async def roll_back(service: Runtime, caller: Identity, name: str, version: int | None) -> None:
    async with service.serving.lock(name):
        await _require_own(service, caller, name)
        version = version or await service.read(records.version_before, name)
        target = await targets.of_version(service, name, version)
        Permit(service, caller).check_code(target.runs_code)
        await _switch(service, name, target, may_wait=False)


async def delete(service: Runtime, caller: Identity, name: str) -> None:
    async def commit() -> None:
        await service.write(records.remove, name)
        service.serving.record_change(name, None)

    async with service.serving.lock(name):
        await _require_own(service, caller, name)
        await asyncio.shield(commit())


async def _switch(service: Runtime, name: str, target: Target, *, may_wait: bool) -> None:
    """`may_wait`: it replaces nothing, so it can be recorded while it waits for a device."""

    async def commit() -> None:
        await service.write(records.switch, target)
        service.serving.record_change(name, target)
        replicas.begin_loading(service, target)

    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(replicas.warm(service, target))
        except Rejection as rejection:
            if not (may_wait and rejection.code == "no_device"):
                raise
        await asyncio.shield(commit())  # Or the database and the memory could disagree.


async def _require_own(service: Runtime, caller: Identity, name: str) -> None:
    caller.require_owner((await service.read(records.find, name)).owner, f"The endpoint {name}")


def _require_own_job(session: Session, caller: Identity, name: str, job_id: str) -> None:
    """An endpoint keeps its job from being deleted, which is not for a teammate to decide."""
    if (job := session.get(JobRow, job_id)) is None:
        raise no_such("job", job_id)
    if all(row.job_id != job_id for row in records.versions(session, name)):
        caller.require_owner(job.owner, job_id)
