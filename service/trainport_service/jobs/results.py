"""Keeps what an attempt produces: epochs and artifacts."""

from collections.abc import Collection
from dataclasses import asdict

from sqlalchemy import bindparam, delete, insert
from sqlmodel import Session, col, select

from trainport.resources import AT_REST, Epoch, EpochLoss, JobWarning
from trainport_service import events
from trainport_service.database.change import Change
from trainport_service.errors import Rejection, no_such
from trainport_service.jobs import best, checkpoints
from trainport_service.storage import Upload
from trainport_service.tables import (
    ArrivalRow,
    ArtifactRow,
    CheckpointRow,
    EpochRow,
    FileRow,
    InheritedRow,
    JobRow,
    ProjectFileRow,
    UserFileRow,
    VersionFileRow,
)

LOSSES_SHOWN = 100
_IDS_PER_QUERY = 10_000  # SQLite binds at most 32,766 values.
WEIGHTS = "model.safetensors"
METADATA = "model.json"
ONNX = "model.onnx"
EXPORTS = (ONNX, "huggingface.tar")
"""Made from the weights on request, and so outdated with them."""

_OUTDATED_WEIGHTS = JobWarning(
    code="weights_outdated",
    message=(
        f"An attempt ended before it could store its weights, so {WEIGHTS} is missing or older "
        "than the checkpoint and the epochs shown. Resume the job, even just to pause it again "
        "once it trains, to store the newer weights."
    ),
)
_SHARING = (ArtifactRow, InheritedRow, ProjectFileRow, ArrivalRow)
_OF_JOB = col(EpochRow.job_id) == bindparam("job")
_INSERT = insert(EpochRow)
_FORGET = delete(EpochRow).where(_OF_JOB, col(EpochRow.epoch) == bindparam("number"))
_FORGET_AFTER = delete(EpochRow).where(_OF_JOB, col(EpochRow.epoch) > bindparam("number"))
_LATEST = (
    select(EpochRow.epoch, EpochRow.loss, EpochRow.val_loss)
    .where(_OF_JOB)
    .order_by(col(EpochRow.epoch).desc())
    .limit(LOSSES_SHOWN)
)
_ALL = select(col(EpochRow.record)).where(_OF_JOB).order_by(col(EpochRow.epoch))
_BEST = (
    select(col(EpochRow.record))
    .where(_OF_JOB, col(EpochRow.val_loss).is_not(None))
    .order_by(col(EpochRow.val_loss), col(EpochRow.epoch))
    .limit(1)
)


def add_epochs(change: Change, job: JobRow, epochs: Collection[Epoch]) -> None:
    """Store epochs, each in place of an earlier one with its number."""
    connection = change.session.connection()
    newest = job.losses[-1].epoch if job.losses else None
    replayed = [e.epoch for e in epochs if newest is not None and e.epoch <= newest]
    if replayed:
        connection.execute(_FORGET, [{"job": job.id, "number": number} for number in replayed])
    rows = {
        e.epoch: {
            "job_id": job.id,
            "epoch": e.epoch,
            "loss": e.loss,
            "val_loss": e.val_loss,
            "record": e,
        }
        for e in epochs
    }
    connection.execute(_INSERT, list(rows.values()))
    _summarise_epochs(change, job, () if replayed else epochs)


def rewind(change: Change, job: JobRow, epochs_done: int, step: int) -> None:
    """Void what lies beyond the point that an attempt starts from."""
    if job.losses:
        change.session.connection().execute(_FORGET_AFTER, {"job": job.id, "number": epochs_done})
        _summarise_epochs(change, job)
    if job.checkpoint:
        checkpoints.rewind(change, job, step)


def add_artifact(change: Change, job: JobRow, upload: Upload, name: str) -> None:
    if name == WEIGHTS and not _is_script(job):
        job.weights_attempt = job.attempt
        job.warnings = [each for each in job.warnings if each != _OUTDATED_WEIGHTS]
        for export in EXPORTS:
            if outdated := _artifact(change.session, job.id, export):
                _discard(change, outdated)
    earlier = _artifact(change.session, job.id, name)
    row = ArtifactRow(job_id=job.id, name=name, created_at=change.now, **asdict(upload))
    _replace(change, earlier, row)


def warn_of_outdated_weights(change: Change, job: JobRow) -> None:
    """Weights are sent as an attempt ends, so one that was lost leaves only its checkpoints."""
    is_outdated = job.checkpoint and job.checkpoint_attempt > job.weights_attempt
    if is_outdated and not _is_script(job) and _OUTDATED_WEIGHTS not in job.warnings:
        events.warn(change, job, _OUTDATED_WEIGHTS)


def add_export(
    change: Change, job_id: str, upload: Upload, weights_sha256: str, name: str = ONNX
) -> None:
    if model_files(change.session, job_id)[0].sha256 != weights_sha256:
        detail = "The job stored new weights while the old ones were exported. Ask again."
        raise Rejection(409, "model_replaced", detail)
    add_artifact(change, change.session.get_one(JobRow, job_id), upload, name)


def model_files(session: Session, job_id: str) -> tuple[ArtifactRow, ArtifactRow]:
    """The job's weights and its model metadata."""
    job = session.get(JobRow, job_id)
    if job is None:
        raise no_such("job", job_id)
    if _is_script(job):
        detail = (
            f"{job.id} runs a script, whose model Trainport cannot load to predict, export or "
            "start from. Download its artifacts, or train it as a `custom` model."
        )
        raise Rejection(409, "no_model", detail)
    weights, metadata = (_artifact(session, job_id, name) for name in (WEIGHTS, METADATA))
    if weights and metadata:
        return weights, metadata
    advice = "Resume it, or use another job." if job.status in AT_REST else "Wait for its end."
    detail = f"{job.id} has no trained model: its status is {job.status}. {advice}"
    raise Rejection(409, "no_model", detail)


def has_artifact(session: Session, job_id: str, name: str) -> bool:
    return _artifact(session, job_id, name) is not None


def file_ids(session: Session, job_id: str | None = None) -> list[str]:
    """The stored files of one job, or of all."""
    found: list[str] = []
    for table in (CheckpointRow, *_SHARING):
        query = select(table.file_id)
        found += session.exec(query if job_id is None else query.where(table.job_id == job_id))
    return found if job_id else [*found, *session.exec(select(VersionFileRow.file_id))]


def unshared(session: Session, candidates: list[str]) -> set[str]:
    """Those of these files that no job, upload or version of an endpoint still holds."""
    free = set(candidates)
    for start in range(0, len(candidates), _IDS_PER_QUERY):
        some = candidates[start : start + _IDS_PER_QUERY]
        for table in (*_SHARING, UserFileRow, VersionFileRow):
            column = col(table.file_id)
            free.difference_update(session.exec(select(column).where(column.in_(some))))
    return free


def _is_script(job: JobRow) -> bool:
    return "script" in job.spec


def _artifact(session: Session, job_id: str, name: str) -> ArtifactRow | None:
    return session.get(ArtifactRow, {"job_id": job_id, "name": name})


def _summarise_epochs(change: Change, job: JobRow, added: Collection[Epoch] = ()) -> None:
    """`added` are all that has changed, if any are given."""
    connection = change.session.connection()
    latest = connection.execute(_LATEST, {"job": job.id}).all()
    job.losses = [
        EpochLoss(epoch=epoch, loss=loss, val_loss=val_loss)
        for epoch, loss, val_loss in reversed(latest)
    ]
    if (metric := best.metric_of(job)) == "val_loss":
        job.best = connection.scalar(_BEST, {"job": job.id})
    else:
        epochs = [job.best, *added] if added else connection.scalars(_ALL, {"job": job.id})
        job.best = best.best_of(epochs, metric)


def _replace(change: Change, earlier: FileRow | None, row: FileRow) -> None:
    # Even a repeat replaces the file, in case the stored one has been damaged.
    if earlier:
        _discard(change, earlier)
        change.session.flush()
    change.session.add(row)


def _discard(change: Change, row: FileRow) -> None:
    change.obsolete_files.append(row.file_id)
    change.session.delete(row)
