"""All that a job must pass before it is queued, be it alone or one of a group."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends
from sqlmodel import Session

from trainport.script_spec import AnyJob, ScriptJobSpec
from trainport.spec import JobSpec
from trainport_service.access import Caller, CodePermit
from trainport_service.jobs import inputs
from trainport_service.routes.common import Service
from trainport_service.scheduling import quotas


@dataclass(frozen=True)
class _Admission:
    service: Service
    caller: Caller
    permit: CodePermit

    def check(self, session: Session, submitted: JobSpec) -> inputs.Checked:
        self._permit(submitted)
        storage, root = self.service.store.storage, self.service.data_root
        checked = inputs.check(session, submitted, storage=storage, root=root)
        self.permit.check_submit(checked.spec)  # `init_from` may have brought code with it.
        quotas.require_room(session, self.caller.owner, checked.spec.parallel)
        return checked

    def check_any(
        self, session: Session, submitted: AnyJob
    ) -> inputs.Checked | inputs.CheckedScript:
        """For a job by itself. Groups take no scripts."""
        if not isinstance(submitted, ScriptJobSpec):
            return self.check(session, submitted)
        self._permit(submitted)
        storage, root = self.service.store.storage, self.service.data_root
        checked = inputs.check_script(session, submitted, storage=storage, root=root)
        quotas.require_room(session, self.caller.owner, checked.spec.parallel)
        return checked

    def _permit(self, submitted: AnyJob) -> None:
        self.permit.check_submit(submitted)
        self.service.webhook_guard.check_url(submitted.webhook)


async def _admission(service: Service, caller: Caller, permit: CodePermit) -> _Admission:
    return _Admission(service, caller, permit)


Admission = Annotated[_Admission, Depends(_admission)]
