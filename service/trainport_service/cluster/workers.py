"""Workers coming and going, and what each is told to run and to stop."""

import secrets
from collections.abc import Sequence

from sqlalchemy import bindparam
from sqlmodel import Session, col, select

from trainport.protocol import (
    Assignment,
    Exited,
    Node,
    StoredCheckpoint,
    StoredFile,
    SyncReply,
    SyncRequest,
    WorkerOffer,
)
from trainport.resources import WorkerProblem
from trainport.version import OTHER_RELEASE, RELEASES_OF_EARLIER_PROTOCOLS, __version__
from trainport_service import queue
from trainport_service.cluster import nodes, roster
from trainport_service.cluster.leases import Leases
from trainport_service.database.change import Change
from trainport_service.errors import Rejection
from trainport_service.jobs import checkpoints, inputs
from trainport_service.scheduling.known import status_of
from trainport_service.signals import WORKERS
from trainport_service.tables import AssignmentRow, AttemptRow, JobRow, KeyRow, WorkerRow

_NAMED = select(WorkerRow).where(WorkerRow.name == bindparam("name"))
_OPEN = select(AssignmentRow).where(
    col(AssignmentRow.finished_at).is_(None), AssignmentRow.worker_id == bindparam("worker_id")
)


def recognise(session: Session, request: SyncRequest, key_id: str | None = None) -> str | None:
    """The caller's id, or None if the call has news for `check_in` to record."""
    worker = _named(session, request.worker.name)
    if not worker or not worker.online or not _is_same_boot(worker, request.worker):
        return None
    said, stored = (
        (request.worker, request.sees, key_id),
        (worker.offer, worker.sees, worker.key_id),
    )
    is_news = request.leaving or said != stored
    return None if is_news or nodes.has_news(session, worker.id, request) else worker.id


def check_in(
    change: Change, leases: Leases, request: SyncRequest, key_id: str | None = None
) -> str:
    """Record that a worker has come, come back, has news or is leaving. Returns its id."""
    offer = request.worker
    _bury_earlier_boots(change, offer)
    worker = _named(change.session, offer.name)
    if worker and _is_same_boot(worker, offer) and worker.key_id not in (None, key_id):
        detail = f"The worker {offer.name!r} began with another key. Restart it to change its key."
        raise Rejection(409, "name_taken", detail)
    if worker is None or not _is_same_boot(worker, offer):
        if worker and worker.online:
            raise Rejection(
                409,
                "name_taken",
                f"Another worker named {offer.name!r} is online. Give this one another --name, "
                f"or stop the other and wait up to {leases.seconds:g} s.",
            )
        worker = worker or _enrol(change, offer)
        worker.offer, worker.leaving = offer, False
    worker.key_id = key_id
    if offer.problems != worker.offer.problems:
        codes = ", ".join(sorted({repr(problem.code) for problem in offer.problems}))
        change.log_lines.append(f"worker {worker.name} has problems: {codes or 'none'}")
    if (offer, request.sees) != (worker.offer, worker.sees):
        worker.offer, worker.sees, change.replan = offer, request.sees, True
        change.woken.add(WORKERS)
    nodes.record(change, worker.id, request)
    if request.leaving:
        for assignment in _open_assignments(change.session, worker.id):
            if assignment.id not in request.running:
                queue.finish(change, assignment, Exited(outcome="stopped"))
        _set_state(change, worker, online=bool(request.running), leaving=True)
    elif not worker.leaving:
        _set_state(change, worker, online=True, leaving=False)
    leases.renew(worker.id)
    return worker.id


def turn_away(change: Change, offer: WorkerOffer, key_id: str | None = None) -> str:
    """List a worker of another protocol as offline, with the reason. Returns that reason."""
    message = (
        f"The worker runs Trainport {offer.version} and the service {__version__}, which cannot "
        "work together. Upgrade the older of the two, and restart it."
    )
    _bury_earlier_boots(change, offer)
    worker = _named(change.session, offer.name) or _enrol(change, offer)
    is_own = _is_same_boot(worker, offer) and worker.key_id in (None, key_id)
    if worker.online and not is_own:
        return message
    problems = [WorkerProblem(code=OTHER_RELEASE, message=message)]
    if (shown := offer.model_copy(update={"problems": problems})) != worker.offer:
        worker.offer, change.replan = shown, True
        change.log_lines.append(f"worker {worker.name} has problems: {OTHER_RELEASE!r}")
    worker.last_seen_at = change.now
    _set_state(change, worker, online=False, leaving=False)
    for assignment in _open_assignments(change.session, worker.id):
        queue.finish(change, assignment, Exited(outcome="stopped"))  # Not the job's fault.
    return message


def turn_away_outdated(change: Change) -> None:
    """As the service starts. One that outlived an upgrade would get jobs until its next call."""
    for worker in online(change.session):
        if worker.offer.version in RELEASES_OF_EARLIER_PROTOCOLS:
            turn_away(change, worker.offer, worker.key_id)


def expire(change: Change, leases: Leases) -> list[str]:
    """Take the workers whose leases have lapsed offline. Returns their ids."""
    lapsed = leases.lapsed()
    for worker_id in lapsed:
        worker = change.session.get(WorkerRow, worker_id)
        if worker and worker.online:
            cause = f"The worker {worker.name} did not call for {leases.seconds:g} s."
            _lose(change, worker, cause)
            worker.last_seen_at = leases.last_seen(worker_id) or worker.last_seen_at
    return lapsed


def shut_out_keyless(change: Change) -> None:
    """On a closed service. They can never call again, so a job given to one would be lost."""
    revoked = set(change.session.exec(select(KeyRow.id).where(col(KeyRow.revoked_at).is_not(None))))
    for worker in online(change.session):
        if worker.key_id is None:
            _lose(change, worker, f"The worker {worker.name} has no key, and now needs one.")
        elif worker.key_id in revoked:
            _lose(change, worker, f"The key of the worker {worker.name} was revoked.")


def orders(session: Session, worker_id: str, request: SyncRequest) -> SyncReply | None:
    """What the caller should start and stop; None if it is no longer online."""
    worker = session.get_one(WorkerRow, worker_id)
    if not worker.online or not _is_same_boot(worker, request.worker):
        return None
    running, stopping = set(request.running), set(request.stopping)
    reply = SyncReply(nodes=nodes.changed(session, worker_id, request))
    for assignment in _open_assignments(session, worker_id):
        job = session.get_one(JobRow, assignment.job_id)
        if assignment.id not in running:
            reply.run.append(_describe(session, assignment, job))
        elif job.desired != "running" and assignment.id not in stopping:
            reply.stop.append(assignment.id)
        running.discard(assignment.id)
    if strays := running - stopping:
        # An exit that was taken while this call was held leaves nothing to kill.
        exited = select(AssignmentRow.id).where(
            col(AssignmentRow.id).in_(strays), col(AssignmentRow.exited)
        )
        reply.kill.extend(sorted(strays.difference(session.exec(exited))))
    return reply


def online(session: Session) -> Sequence[WorkerRow]:
    return session.exec(select(WorkerRow).where(col(WorkerRow.online))).all()


def _enrol(change: Change, offer: WorkerOffer) -> WorkerRow:
    roster.forget_stale(change)
    worker = WorkerRow(
        id=f"wrk_{secrets.token_hex(10)}", name=offer.name, offer=offer, last_seen_at=change.now
    )
    change.session.add(worker)
    return worker


def _named(session: Session, name: str) -> WorkerRow | None:
    return session.exec(_NAMED, params={"name": name}).first()


def _open_assignments(session: Session, worker_id: str) -> Sequence[AssignmentRow]:
    return session.exec(_OPEN, params={"worker_id": worker_id}).all()


def _is_same_boot(worker: WorkerRow, offer: WorkerOffer) -> bool:
    return (worker.offer.instance, worker.offer.boot) == (offer.instance, offer.boot)


def _bury_earlier_boots(change: Change, offer: WorkerOffer) -> None:
    for worker in online(change.session):
        if worker.offer.instance == offer.instance and worker.offer.boot < offer.boot:
            _lose(change, worker, f"The worker {worker.name} died and was started again.")


def _lose(change: Change, worker: WorkerRow, cause: str) -> None:
    _set_state(change, worker, online=False, leaving=worker.leaving)
    for assignment in _open_assignments(change.session, worker.id):
        queue.lose(change, assignment, cause)


def _set_state(change: Change, worker: WorkerRow, *, online: bool, leaving: bool) -> None:
    if (worker.online, worker.leaving) != (online, leaving):
        worker.online, worker.leaving, worker.last_seen_at = online, leaving, change.now
        change.replan = True
        change.woken |= {("worker", worker.id), WORKERS}
        change.log_lines.append(f"worker {worker.name} is {status_of(worker)}")


def _script_env(job: JobRow) -> dict[str, str]:
    """Only the spec as it was submitted has the values, and no route shows that."""
    env: dict[str, str] = job.submitted_spec.get("script", {}).get("env", {})
    return env


def _describe(session: Session, assignment: AssignmentRow, job: JobRow) -> Assignment:
    spec = queue.spec_of(job)
    placement = session.get_one(AttemptRow, (job.id, assignment.attempt)).placement
    stored = checkpoints.whole(session, job.id) if job.checkpoint else []
    url = f"/v1/workers/assignments/{assignment.id}"
    described = Assignment(
        id=assignment.id,
        job_id=job.id,
        attempt=assignment.attempt,
        spec=spec,
        strategy=placement.strategy_in_spec,
        devices=assignment.devices,
        nodes=[Node(name=each.name, devices=len(each.devices)) for each in placement.workers],
        node=assignment.node,
        checkpoints=[
            StoredCheckpoint(
                step=parts[0].step,
                parts=[
                    StoredFile(
                        url=f"{url}/checkpoints/{row.file_id}",
                        sha256=row.sha256,
                        size_bytes=row.size_bytes,
                    )
                    for row in parts
                ],
            )
            for parts in stored
        ],
        env=_script_env(job),
        stop_after_epoch=job.stop_after_epoch,
        seconds_left=spec.timeout_seconds and max(0, spec.timeout_seconds - job.seconds_used),
    )
    return described.model_copy(update=inputs.describe(session, job.id, spec, f"{url}/inputs"))
