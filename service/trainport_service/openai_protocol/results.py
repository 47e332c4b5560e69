"""A job's events, weights and curve, as OpenAI's events, checkpoints and result files."""

import math
import re
from collections.abc import Mapping
from typing import Any

from sqlmodel import Session, col, select

from trainport.events import Event
from trainport.resources import AT_REST, Epoch, StepPoint
from trainport_service import events
from trainport_service.jobs import steps
from trainport_service.jobs.results import WEIGHTS
from trainport_service.openai_protocol import files
from trainport_service.openai_protocol.replies import (
    FileObject,
    FineTuningCheckpoint,
    FineTuningEvent,
    seconds,
)
from trainport_service.tables import ArtifactRow, FineTuningRow, JobRow, StepRow
from trainport_service.web.csv_text import csv_text

MAX_FILES_LISTED = 20
"""Each is written out to learn its size."""

_COLUMNS = ["step", "train_loss", "train_accuracy", "valid_loss", "valid_mean_token_accuracy"]
_SUCCEEDED = select(JobRow).where(
    col(JobRow.id) == FineTuningRow.job_id, JobRow.status == "succeeded"
)


def newest_events(
    session: Session, row: FineTuningRow, after: str | None, limit: int
) -> list[FineTuningEvent]:
    """Up to `limit` of those before the event `after`. A job's events are numbered without gaps."""
    job = session.get_one(JobRow, row.job_id)
    last = job.last_event_id
    if after:
        last = max(0, min(last, int(after.rpartition("_")[2]) - 1))
    batch = events.read(session, job.id, max(0, last - limit), min(limit, last))
    return [
        FineTuningEvent(
            id=f"ftevent_{job.id.removeprefix('job_')}_{event.id}",
            created_at=seconds(event.created_at),
            **_told(event, row, job),
        )
        for event in reversed(batch.events)
    ]


def _told(event: Event, row: FineTuningRow, job: JobRow) -> dict[str, Any]:
    match event.type:
        case "status":
            status, error = event.data.status, event.data.error
            said = {
                "succeeded": "The job has successfully completed. New fine-tuned model created: "
                f"{row.fine_tuned_model}",
                "failed": "The job failed.",
            }.get(status, f"The job is {status}.")
            parts = [said, event.data.status_reason, error.message if error else None]
            level = "error" if status == "failed" else "warn" if error else "info"
            return {"level": level, "message": " ".join(filter(None, parts))}
        case "warning":
            return {"level": "warn", "message": event.data.message}
        case "checkpoint":
            return {"message": f"The job can resume from step {event.data.step}."}
        case "progress":
            step, total, loss = event.data.step, event.data.steps, event.data.loss
            if loss is None:
                return {"message": f"Step {step}/{total}"}
            place = f"Step {step}/{total}"
            data = {"step": step, "total_steps": total, "train_loss": loss}
        case "epoch":
            step, total = _last_step(event.data, job), job.progress.steps
            place = f"Epoch {event.data.epoch}, to step {step}/{total}"
            data = {"total_steps": total} | _measured(step, event.data)
    losses = {"training": data.get("train_loss"), "validation": data.get("valid_loss")}
    said = ", ".join(f"{name} loss={loss:.4f}" for name, loss in losses.items() if loss is not None)
    return {"type": "metrics", "message": f"{place}: {said}", "data": data}


def _last_step(epoch: Epoch, job: JobRow) -> int:
    """Only a last epoch, which `max_steps` has cut, has fewer rows than the others."""
    if epoch.epoch == job.progress.epochs and job.progress.steps:
        return job.progress.steps
    return epoch.epoch * math.ceil((epoch.samples or 0) / int(job.spec["batch_size"]))


def _measured(step: int, at: Epoch | StepPoint | StepRow | None) -> dict[str, Any]:
    """Every validation covers the whole file."""
    values: Mapping[str, float | None] = {}
    if at:
        valid = {"loss": at.val_loss, "mean_token_accuracy": at.metrics.get("val_token_accuracy")}
        values = {"train_loss": at.loss} | {
            f"{extent}_{name}": value
            for extent in ("valid", "full_valid")
            for name, value in valid.items()
        }
    return {"step": step} | {name: value for name, value in values.items() if value is not None}


def is_checkpoint(model: str) -> bool:
    return re.fullmatch(r"ckpt-step-\d+", model.rpartition(":")[2]) is not None


def checkpoints(session: Session, row: FineTuningRow) -> list[FineTuningCheckpoint]:
    """A job keeps one set of weights to use, which it stores as it stops: its best, or its last."""
    job = session.get_one(JobRow, row.job_id)
    weights = session.get(ArtifactRow, {"job_id": job.id, "name": WEIGHTS})
    if not weights or job.status not in AT_REST or job.checkpoint_attempt > job.weights_attempt:
        return []
    point, best = job.best_point, job.best
    at: Epoch | StepPoint | StepRow | None
    if best and (point is None or (best.val_loss or 0) < (point.val_loss or 0)):
        step, at = _last_step(best, job), best
    elif point:
        step, at = point.step, point
    else:
        step = job.checkpoint.step if job.checkpoint else job.progress.step
        at = session.get(StepRow, {"job_id": job.id, "step": step})
    checkpoint = FineTuningCheckpoint(
        id=f"ftckpt_{job.id.removeprefix('job_')}_{step}",
        created_at=seconds(weights.created_at),
        fine_tuned_model_checkpoint=f"{row.fine_tuned_model}:ckpt-step-{step}",
        fine_tuning_job_id=job.id,
        step_number=step,
        metrics=_measured(step, at),
    )
    return [checkpoint]


def file_id_of(job_id: str) -> str:
    return job_id.replace("job_", "file_", 1)


def _job_id_of(file_id: str) -> str:
    return f"job_{file_id.removeprefix('file_')}"


def result_file(session: Session, file_id: str) -> tuple[FileObject, bytes] | None:
    """It is written from the job's curve whenever it is asked for, and never stored."""
    job = session.exec(_SUCCEEDED.where(JobRow.id == _job_id_of(file_id))).first()
    return _written(session, job) if job and file_id == file_id_of(job.id) else None


def listed_files(session: Session, after: str | None, limit: int, order: str) -> list[FileObject]:
    query = files.paged(_SUCCEEDED, col(JobRow.id), after and _job_id_of(after), order)
    return [_written(session, job)[0] for job in session.exec(query.limit(limit)).all()]


def _written(session: Session, job: JobRow) -> tuple[FileObject, bytes]:
    points = steps.thinned(session, job.id, 0, steps.MAX_THINNED_POINTS).data
    rows = (_measured(point.step, point) for point in points)
    content = csv_text([_COLUMNS, *([row.get(name) for name in _COLUMNS] for row in rows)]).encode()
    file = FileObject(
        id=file_id_of(job.id),
        bytes=len(content),
        created_at=seconds(job.finished_at or job.created_at),
        filename="step_metrics.csv",
        purpose="fine-tune-results",
        status="processed",
    )
    return file, content
