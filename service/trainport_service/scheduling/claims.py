"""The devices of endpoints. A claim waits like a job for one device, ahead of its owner's jobs."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace

from sqlmodel import Session, select

from trainport_service.database.change import Change
from trainport_service.scheduling.model import Demand, KnownWorker, Plan, RunningJob, WaitingJob
from trainport_service.tables import ClaimRow, WorkerRow

_BEFORE_JOBS = 2**63
_ALL = select(ClaimRow)


@dataclass(frozen=True)
class Wish:
    """As in `ClaimRow`."""

    owner: str
    runs_code: bool
    extra: str | None
    least_bytes: int


def id_of(endpoint: str) -> str:
    """It sorts before every job's, and so counts as older."""
    return f"endpoint {endpoint}"


def every(session: Session) -> Sequence[ClaimRow]:
    return session.exec(_ALL).all()


def place_of(session: Session, endpoint: str) -> tuple[ClaimRow | None, WorkerRow | None]:
    row = session.get(ClaimRow, endpoint)
    return row, session.get(WorkerRow, row.worker_id) if row and row.worker_id else None


def claim(change: Change, endpoint: str, wish: Wish) -> None:
    """A device that it holds already stays with it."""
    row = change.session.get(ClaimRow, endpoint) or ClaimRow(endpoint=endpoint, **asdict(wish))
    change.session.add(row.sqlmodel_update(asdict(wish)))
    change.replan = True


def move_from(change: Change, endpoint: str, worker_id: str) -> None:
    row = change.session.get(ClaimRow, endpoint)
    if row and row.worker_id == worker_id:
        row.worker_id, row.device, row.lost_worker_id = None, None, worker_id
        change.replan = True


def give_up(change: Change, endpoints: Collection[str]) -> None:
    for row in every(change.session):
        if row.endpoint in endpoints:
            change.session.delete(row)
            change.replan = True


def with_claims(claims: Sequence[ClaimRow], workers: Sequence[KnownWorker]) -> list[KnownWorker]:
    """The workers with the devices that endpoints hold. A claim on a lost one waits again."""
    known = {worker.id: worker for worker in workers}
    for row in claims:
        worker, index = known.get(row.worker_id or ""), row.device
        if worker and worker.status != "offline" and index is not None and index in worker.working:
            holders = list(worker.holders)
            holders[index] = RunningJob(id_of(row.endpoint), row.owner)
            serving = {**worker.serving, index: row.endpoint}
            withdrawn = {**worker.withdrawn, index: "endpoint"}
            known[worker.id] = replace(
                worker, holders=holders, serving=serving, withdrawn=withdrawn
            )
        elif row.worker_id:
            row.worker_id = row.device = None
    return list(known.values())


def waiting(claims: Sequence[ClaimRow]) -> list[WaitingJob]:
    return [
        WaitingJob(
            id_of(row.endpoint),
            row.owner,
            _BEFORE_JOBS,
            Demand(
                runs_code=row.runs_code,
                extra=row.extra,
                more_than=row.least_bytes,
                avoid=(row.lost_worker_id,) if row.lost_worker_id else (),
            ),
        )
        for row in claims
        if row.worker_id is None
    ]


def grant(claims: Sequence[ClaimRow], decided: Plan) -> None:
    """Takes the claims out of the plan, which is then of jobs alone."""
    rows = {id_of(row.endpoint): row for row in claims}
    decided.reserving.difference_update(rows)
    for start in [start for start in decided.starts if start.job_id in rows]:
        decided.starts.remove(start)
        row = rows[start.job_id]
        ((row.worker_id, (row.device,)),) = start.shares.items()
