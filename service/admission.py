"""All that a job must pass before it is queued, be it alone or one of a group."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends
from sqlmodel import Session

from service import inputs, quotas
from service.access import Caller, CodePermit
from service.routes.common import Service
from trainport.spec import JobSpec


@dataclass(frozen=True)
class _Admission:
    service: Service
    caller: Caller
    permit: CodePermit

    def check(self, session: Session, submitted: JobSpec) -> inputs.Checked:
        service = self.service
        self.permit.check_submit(submitted)
        service.webhook_guard.check_url(submitted.webhook)
        storage, root = service.store.storage, service.data_root
        checked = inputs.check(session, submitted, storage=storage, root=root)
        self.permit.check_submit(checked.spec)  # `init_from` may have brought code with it.
        quotas.require_room(session, self.caller.owner, checked.spec.parallel)
        return checked


async def _admission(service: Service, caller: Caller, permit: CodePermit) -> _Admission:
    return _Admission(service, caller, permit)


Admission = Annotated[_Admission, Depends(_admission)]
