"""Turns the workers' rows into the resources that users see."""

from sqlmodel import Session, col, select

from trainport.protocol import DeviceUsage
from trainport.resources import Device, Worker
from trainport.spec import MAX_DEVICES
from trainport.version import OTHER_RELEASE
from trainport_service.cluster import roster
from trainport_service.cluster.leases import Leases
from trainport_service.scheduling.known import status_of
from trainport_service.tables import AssignmentRow, ClaimRow, JobRow, WorkerRow

Holders = dict[tuple[str | None, int | None], dict[str, str]]
"""By worker and device: the `job_id` or the `endpoint`."""


def all_workers(session: Session, leases: Leases) -> list[Worker]:
    holders = _holders(session)
    return [
        _worker(row, holders, leases)
        for row in session.exec(select(WorkerRow).order_by(col(WorkerRow.name)))
    ]


def worker(session: Session, leases: Leases, name: str) -> Worker:
    return _worker(roster.find(session, name), _holders(session), leases)


def _holders(session: Session) -> Holders:
    """A job that runs alone holds all the devices of its workers that no endpoint has."""
    held = (
        select(AssignmentRow, JobRow.alone)
        .join(JobRow, col(JobRow.id) == AssignmentRow.job_id)
        .where(col(AssignmentRow.finished_at).is_(None), col(AssignmentRow.released_at).is_(None))
    )
    jobs: Holders = {
        (assignment.worker_id, index): {"job_id": assignment.job_id}
        for assignment, is_alone in session.exec(held)
        for index in (range(MAX_DEVICES) if is_alone else assignment.devices)
    }
    claims = session.exec(select(ClaimRow))
    return jobs | {(row.worker_id, row.device): {"endpoint": row.endpoint} for row in claims}


def _worker(row: WorkerRow, holders: Holders, leases: Leases) -> Worker:
    offer, status = row.offer, status_of(row)
    usage = dict(enumerate(leases.usage.get(row.id, []) if row.online else []))
    devices = [
        Device(
            id=f"{offer.accelerator}:{index}",
            name=device.name,
            memory_bytes=device.memory_bytes,
            job_id=holders.get((row.id, index), {}).get("job_id"),
            endpoint=holders.get((row.id, index), {}).get("endpoint"),
            **usage.get(index, DeviceUsage()).model_dump(),
        )
        for index, device in enumerate(offer.devices)
    ]
    free = [i for i in range(len(devices)) if not ((row.id, i) in holders or offer.problem_of(i))]
    return Worker(
        id=row.id,
        name=row.name,
        status=status,
        drained=row.drained,
        accelerator=offer.accelerator,
        devices=devices,
        free_devices=len(free) if status == "online" else 0,
        problems=[each for each in offer.problems if row.online or each.code == OTHER_RELEASE],
        version=offer.version,
        torch_version=offer.torch_version,
        last_seen_at=leases.last_seen(row.id) or row.last_seen_at,
    )
