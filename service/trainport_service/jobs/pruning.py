"""Deletes the jobs that ended long ago, a few at a time."""

import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlmodel import Session, col, func, select, union
from sqlmodel import delete as delete_rows

from trainport.operations import Pruned
from trainport_service import queue
from trainport_service.database.change import Change
from trainport_service.tables import (
    ArtifactRow,
    CheckpointRow,
    DeliveryRow,
    GroupRow,
    JobRow,
    ProjectFileRow,
    VersionRow,
)

BATCH_JOBS = 50
BATCH_SECONDS = 0.05
"""Other writes wait for a batch, so it ends after the job during which this time runs out."""


def survey(session: Session, before: datetime) -> Pruned:
    jobs = _prunable(before)
    count = session.exec(select(func.count()).select_from(jobs.subquery())).one()
    return Pruned(jobs=count, size_bytes=_size(session, jobs))


def next_batch(session: Session, before: datetime, after: str) -> list[str]:
    query = _prunable(before).where(col(JobRow.id) > after)
    return list(session.exec(query.order_by(col(JobRow.id)).limit(BATCH_JOBS)))


def delete(change: Change, before: datetime, job_ids: Sequence[str]) -> tuple[Pruned, str]:
    """Delete the first few of these jobs. Also returns the id of the last one dealt with."""
    session, deadline = change.session, time.monotonic() + BATCH_SECONDS
    # One may have been resumed or deleted since it was found.
    still = set(session.exec(_prunable(before).where(col(JobRow.id).in_(job_ids))))
    jobs = size_bytes = 0
    for job_id in job_ids:
        if job_id in still:
            jobs, size_bytes = jobs + 1, size_bytes + _size(session, [job_id])
            queue.delete(change, job_id)
            session.flush()
        if time.monotonic() > deadline:
            break
    return Pruned(jobs=jobs, size_bytes=size_bytes), job_id


def delete_emptied_groups(change: Change, before: datetime) -> None:
    """A comparison or a sweep goes with the last of its jobs."""
    has_jobs = select(JobRow.id).where(JobRow.group_id == GroupRow.id).exists()
    change.session.exec(delete_rows(GroupRow).where(col(GroupRow.finished_at) <= before, ~has_jobs))


def _prunable(before: datetime) -> Any:
    owed = select(DeliveryRow.id).where(
        DeliveryRow.job_id == JobRow.id, DeliveryRow.status == "pending"
    )
    in_young_group = select(GroupRow.id).where(
        GroupRow.id == JobRow.group_id,
        col(GroupRow.finished_at).is_(None) | (col(GroupRow.finished_at) > before),
    )
    served = select(VersionRow.job_id).where(VersionRow.job_id == JobRow.id)
    return select(JobRow.id).where(
        col(JobRow.finished_at) <= before,
        ~owed.exists(),
        ~served.exists(),
        ~in_young_group.exists(),
    )


def _size(session: Session, job_ids: Any) -> int:
    """A file with two names counts once."""
    of_each = (
        select(table.file_id, table.size_bytes).where(col(table.job_id).in_(job_ids))
        for table in (ArtifactRow, CheckpointRow, ProjectFileRow)
    )
    files = union(*of_each).subquery()
    return int(session.exec(select(func.sum(files.c.size_bytes))).one() or 0)
