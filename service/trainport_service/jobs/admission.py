"""All that a job must pass before it is queued, be it alone or one of a group."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends
from sqlmodel import Session, select

from trainport.extras import how_to_get
from trainport.kinds import is_language
from trainport.refusal import Refusal
from trainport.script_spec import AnyJob, ScriptJobSpec
from trainport.spec import JobSpec, ResolvedSpec
from trainport_service.access import Caller, CodePermit
from trainport_service.jobs import inputs
from trainport_service.routes.common import Service
from trainport_service.scheduling import quotas
from trainport_service.tables import WorkerRow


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
        _require_extra(session, checked.spec)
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


def _require_extra(session: Session, spec: ResolvedSpec) -> None:
    """A job may wait for a worker that is yet to come, but not in vain beside those online."""
    extra = spec.model.extra
    # Release 0.1.0 queued a classifier from the Hub in any case, so that stays.
    if not extra or (extra == "huggingface" and not is_language(spec.task)):
        return
    known = session.exec(select(WorkerRow)).all()
    is_awaited = set(spec.parallel.workers or ()) - {worker.name for worker in known}
    is_offered = any(extra in worker.offer.extras for worker in known)
    if any(worker.online for worker in known) and not (is_offered or is_awaited):
        advice = f"{how_to_get(extra, where='a worker')}, restart it and submit the job again."
        raise Refusal("model", f"No worker has {advice}")


async def _admission(service: Service, caller: Caller, permit: CodePermit) -> _Admission:
    return _Admission(service, caller, permit)


Admission = Annotated[_Admission, Depends(_admission)]
