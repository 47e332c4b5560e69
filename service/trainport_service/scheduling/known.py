"""Shows a stored worker to the scheduler."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Literal

from sqlalchemy import Row

from trainport_service.scheduling.model import KnownWorker, RunningJob
from trainport_service.tables import WorkerRow

PATIENCE = timedelta(minutes=5)
"""How long a worker that has gone offline is still counted on."""


def status_of(worker: WorkerRow | Row[Any]) -> Literal["online", "draining", "offline"]:
    if not worker.online:
        return "offline"
    return "draining" if worker.leaving or worker.drained else "online"


def known_worker(
    row: WorkerRow | Row[Any], now: datetime, holders: Sequence[RunningJob | None] = ()
) -> KnownWorker:
    """Without `holders` it is shown as idle."""
    offer = row.offer
    return KnownWorker(
        row.id,
        row.name,
        offer.accelerator,
        holders=holders or [None] * len(offer.devices),
        status=status_of(row),
        long_gone=not row.online and now >= row.last_seen_at + PATIENCE,
        sees=row.sees,
        versions=f"Trainport {offer.version} and torch {offer.torch_version}",
        has_bf16=offer.has_bf16,
        allows_code=offer.allows_code,
        extras=offer.extras,
        withdrawn={
            index: problem.code
            for index in range(len(offer.devices))
            if (problem := offer.problem_of(index))
        },
        is_sliced=any(device.is_slice for device in offer.devices),
        memory=[
            device.memory_bytes if offer.accelerator == "cuda" else offer.memory_bytes
            for device in offer.devices
        ],
        estimates=offer.memory_bytes is not None,
    )
