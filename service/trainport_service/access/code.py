"""Users' code is a shell as the worker's account, so it runs only where all have allowed it."""

from typing import Annotated

from fastapi import Depends
from sqlmodel import Session

from trainport.script_spec import AnyJob
from trainport_service import queue
from trainport_service.access.callers import Caller
from trainport_service.access.identity import Identity
from trainport_service.errors import Rejection, no_such
from trainport_service.routes.common import Service, refusals
from trainport_service.runtime import Runtime
from trainport_service.tables import JobRow

CODE_REFUSAL = refusals({403: "`code_not_allowed`: the job runs a user's own code."})

_START_SERVICE = "start the service and a worker with --allow-code"


class Permit:
    def __init__(self, service: Runtime, caller: Identity) -> None:
        self._service = service
        self._caller = caller
        self._service_allows = service.settings.allow_code

    def check_submit(self, spec: AnyJob) -> None:
        """New code needs the leave of both the service and the caller's key."""
        fixes = [] if self._service_allows else [_START_SERVICE]
        if not self._caller.allow_code:
            command = f"trainport keys create {self._caller.owner} --role {self._caller.role}"
            fixes.append(f"use a key made by `{command} --allow-code`")
        if fixes and spec.runs_code:
            raise _refusal(fixes)

    async def check_job(self, job_id: str) -> None:
        """To run a job's code again needs only the service's leave: its submitter had the key."""
        self.check_code(not self._service_allows and await self._service.glance(_runs_code, job_id))

    def check_code(self, runs_code: bool) -> None:
        if runs_code and not self._service_allows:
            raise _refusal([_START_SERVICE])


def _runs_code(session: Session, job_id: str) -> bool:
    if job := session.get(JobRow, job_id):
        return queue.spec_of(job).runs_code
    raise no_such("job", job_id)


def _refusal(fixes: list[str]) -> Rejection:
    return Rejection(
        403,
        "code_not_allowed",
        "This job runs a user's own code, which can do all that the worker's account can. To "
        f"allow that, {', and '.join(fixes)}.",
    )


async def _permit(service: Service, caller: Caller) -> Permit:
    return Permit(service, caller)


CodePermit = Annotated[Permit, Depends(_permit)]
