"""The caller, as routes see it."""

from typing import Annotated

from fastapi import Depends, Request
from sqlmodel import Session, select

from trainport_service.access.identity import Identity
from trainport_service.errors import no_such
from trainport_service.routes.common import JobId, Service
from trainport_service.tables import JobRow


async def _caller(request: Request) -> Identity:
    identity: Identity = request.scope["caller"]  # The gate has put it there.
    return identity


Caller = Annotated[Identity, Depends(_caller)]


async def _admin(caller: Caller) -> Identity:
    caller.require_admin()
    return caller


async def _key_id(caller: Caller) -> str | None:
    return caller.key_id


async def _own_job_id(service: Service, caller: Caller, job_id: JobId) -> str:
    if not caller.is_admin:
        caller.require_owner(await service.read(_owner_of, job_id), job_id)
    return job_id


def _owner_of(session: Session, job_id: str) -> str:
    if owner := session.exec(select(JobRow.owner).where(JobRow.id == job_id)).first():
        return owner
    raise no_such("job", job_id)


Admin = Annotated[Identity, Depends(_admin)]
WorkerKeyId = Annotated[str | None, Depends(_key_id)]
OwnJobId = Annotated[str, Depends(_own_job_id)]
"""The id of a job that the caller may change."""
