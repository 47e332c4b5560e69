"""Keeps a job's checkpoints. Each has one part, or one from every rank, and counts once whole."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict

from sqlalchemy import bindparam
from sqlmodel import Session, col, select

from trainport.protocol import CheckpointPart
from trainport.resources import Checkpoint, JobWarning
from trainport_service import events
from trainport_service.database.change import Change
from trainport_service.storage import Upload
from trainport_service.tables import CheckpointRow, JobRow

KEPT = 2

Parts = list[CheckpointRow]

_ROWS = (
    select(CheckpointRow)
    .where(CheckpointRow.job_id == bindparam("job"))
    .order_by(col(CheckpointRow.part))
)


def add_part(change: Change, job: JobRow, upload: Upload, part: CheckpointPart) -> None:
    session = change.session
    before = whole(session, job.id)
    key = {"job_id": job.id, "attempt": job.attempt} | part.model_dump(exclude={"epoch", "parts"})
    # Even a repeat replaces the file, in case the stored one has been damaged.
    if earlier := session.get(CheckpointRow, key):
        _discard(change, [[earlier]])
        session.flush()
    facts = key | part.model_dump() | asdict(upload)
    session.add(CheckpointRow.model_validate(facts | {"created_at": change.now}))

    stored, unfinished = _sorted(session, job.id)
    newest_of_step = {parts[0].step: parts for parts in reversed(stored)}
    kept = [parts for parts in stored if newest_of_step[parts[0].step] is parts][:KEPT]
    if kept and (not before or kept[0][0].step > before[0][0].step):
        job.faults_since_checkpoint = 0
        job.checkpoint_attempt = job.attempt
    for parts in kept:
        if _describe(parts) not in map(_describe, before):  # A job's end may write one again.
            events.emit(change, job, "checkpoint", _describe(parts))
    _keep(change, job, stored, kept)
    # One that a slow node has yet to finish may stay beside the attempt's last.
    overtaken = max(map(_age, kept), default=())
    awaited = [parts for parts in unfinished if _age(parts) > overtaken][:KEPT]
    _discard(change, (parts for parts in unfinished if parts not in awaited))


def rewind(change: Change, job: JobRow, step: int) -> None:
    """Unfinished ones stay: another node's first part can come before the news of the start."""
    stored = whole(change.session, job.id)
    _keep(change, job, stored, [parts for parts in stored if parts[0].step <= step])


def drop_unfinished(change: Change, job: JobRow, *, warn: bool) -> None:
    """As an attempt ends, since no other can finish them."""
    _, unfinished = _sorted(change.session, job.id)
    if unfinished and warn:
        parts = unfinished[0]
        fallback = f"step {job.checkpoint.step}" if job.checkpoint else "the very beginning"
        message = (
            f"Only {len(parts)} of the {parts[0].parts} parts of the checkpoint of step "
            f"{parts[0].step} were stored, so a resume goes on from {fallback}."
        )
        events.warn(change, job, JobWarning(code="checkpoint_unfinished", message=message))
    _discard(change, unfinished)


def whole(session: Session, job_id: str) -> list[Parts]:
    """Newest first, each with its parts in order."""
    return _sorted(session, job_id)[0]


def _sorted(session: Session, job_id: str) -> tuple[list[Parts], list[Parts]]:
    """The whole ones and the others."""
    found: dict[tuple[int, ...], Parts] = defaultdict(list)
    for row in session.exec(_ROWS, params={"job": job_id}):
        found[row.step, row.attempt, row.repeat, row.epoch, row.parts].append(row)
    newest_first = [found[key] for key in sorted(found, reverse=True)]
    return (
        [parts for parts in newest_first if len(parts) == parts[0].parts],
        [parts for parts in newest_first if len(parts) < parts[0].parts],
    )


def _age(parts: Parts) -> tuple[int, ...]:
    return parts[0].attempt, parts[0].step, parts[0].repeat


def _keep(change: Change, job: JobRow, stored: list[Parts], kept: list[Parts]) -> None:
    _discard(change, (parts for parts in stored if parts not in kept))
    job.checkpoint = _describe(kept[0]) if kept else None


def _discard(change: Change, checkpoints: Iterable[Parts]) -> None:
    for parts in checkpoints:
        for row in parts:
            change.obsolete_files.append(row.file_id)
            change.session.delete(row)


def _describe(parts: Parts) -> Checkpoint:
    size_bytes = sum(row.size_bytes for row in parts)
    return Checkpoint(epoch=parts[0].epoch, step=parts[0].step, size_bytes=size_bytes)
