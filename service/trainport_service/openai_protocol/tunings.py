"""The jobs that came through OpenAI's protocol, and the names of their models."""

import hashlib
import time
from collections.abc import Sequence
from itertools import islice
from typing import Any

from sqlmodel import Session, col, select

from trainport_service.errors import Rejection, key_reused, quoted
from trainport_service.jobs import views
from trainport_service.openai_protocol import files, results
from trainport_service.openai_protocol.repeats import Repeat
from trainport_service.openai_protocol.replies import (
    FineTuningError,
    FineTuningJob,
    ModelObject,
    OwnStatus,
    TuningStatus,
    seconds,
)
from trainport_service.openai_protocol.requests import (
    FineTuningMethod,
    FineTuningRequest,
    Hyperparameters,
)
from trainport_service.scheduling.dispatch import Outlook
from trainport_service.tables import EpochRow, FineTuningRow, JobRow

_PARAMETERS_AT_FAULT = {"invalid_data": "training_file", "invalid_model": "model"}
_ROWS_PER_FETCH = 500
_JOINED = col(JobRow.id) == FineTuningRow.job_id


def digest(owner: str, asked: FineTuningRequest) -> str:
    request = f"{owner}\n{asked.model_dump_json(exclude_defaults=True)}"
    return hashlib.sha256(request.encode()).hexdigest()


def made_before(session: Session, owner: str, sha256: str, repeat: Repeat) -> str | None:
    """The job that an earlier try of this request made."""
    if repeat.key:
        same_key = select(JobRow.id).filter_by(owner=owner, idempotency_key=repeat.key)
        job_id = session.exec(same_key).first()
        if job_id and getattr(session.get(FineTuningRow, job_id), "request_sha256", "") != sha256:
            raise key_reused(job_id)
        return job_id
    if since := repeat.since():
        same = select(JobRow.id).where(_JOINED, FineTuningRow.request_sha256 == sha256)
        recent = same.where(JobRow.created_at >= since).order_by(col(JobRow.id).desc())
        return session.exec(recent).first()
    return None


def model_name(repo: str, owner: str, suffix: str, job_id: str) -> str:
    return ":".join(["ft", repo.rpartition("/")[2], owner, suffix, job_id.removeprefix("job_")])


def job_behind(session: Session, model: str) -> str:
    """Of a `fine_tuned_model` or a checkpoint's name. Any other name is given back."""
    if not model.startswith("ft:"):
        return model
    name = model.rpartition(":")[0] if results.is_checkpoint(model) else model
    row = session.get(FineTuningRow, f"job_{name.rpartition(':')[2]}")
    if row is None or row.fine_tuned_model != name:
        raise no_such_model(model)
    if name != model:
        kept = results.checkpoints(session, row)
        if model not in [each.fine_tuned_model_checkpoint for each in kept]:
            raise no_such_model(model)
    return row.job_id


def no_such_model(model: str) -> Rejection:
    detail = f"There is no model {quoted(model)}. GET /openai/v1/models lists the models."
    return Rejection(404, "model_not_found", detail)


def models(session: Session) -> list[ModelObject]:
    columns = select(FineTuningRow.fine_tuned_model, JobRow.owner, JobRow.finished_at)
    query = columns.where(_JOINED, JobRow.status == "succeeded").order_by(col(JobRow.id).desc())
    return [
        ModelObject(id=name, created=seconds(finished_at), owned_by=owner)
        for name, owner, finished_at in session.exec(query)
        if finished_at
    ]


def find(session: Session, job_id: str) -> FineTuningRow:
    if row := session.get(FineTuningRow, job_id):
        return row
    detail = (
        f"There is no fine-tuning job {quoted(job_id)}. GET /openai/v1/fine_tuning/jobs lists "
        "those that were made through this protocol."
    )
    raise Rejection(404, "not_found", detail)


def listed(
    session: Session, outlook: Outlook, after: str | None, limit: int, labels: dict[str, str] | None
) -> Sequence[FineTuningJob]:
    """Those that have all these `labels`; for None, those that were given none."""

    def matches(own: dict[str, str] | None) -> bool:
        return own is None if labels is None else labels.items() <= (own or {}).items()

    job_id = col(FineTuningRow.job_id)
    query = files.paged(select(job_id, col(FineTuningRow.labels)), job_id, after)
    options = {"yield_per": _ROWS_PER_FETCH}
    with session.connection().execute(query, execution_options=options) as rows:
        ids = list(islice((row.job_id for row in rows if matches(row.labels)), limit))
    return [show(session, outlook, each) for each in ids]


def show(session: Session, outlook: Outlook, job_id: str) -> FineTuningJob:
    row, job = find(session, job_id), views.job(session, outlook, job_id)
    status: TuningStatus = "queued" if job.status == "paused" else job.status
    if job.status == "queued" and session.get_one(JobRow, job_id).unchecked:
        status = "validating_files"
    is_done, left = status == "succeeded", job.progress.eta_seconds
    settings: dict[str, Any] = {
        # A job that only `max_steps` ends learns its epochs from its data.
        "n_epochs": job.progress.epochs or "auto",
        "batch_size": job.spec["batch_size"],
        "learning_rate_multiplier": row.learning_rate_multiplier,
    }
    beta = job.spec["loss"].get("beta")
    kind, own = ("dpo", {"beta": beta}) if beta else ("supervised", {})
    method = {"type": kind, kind: {"hyperparameters": settings | own}}
    error = job.error and FineTuningError(
        code=job.error.code,
        message=job.error.message,
        param=_PARAMETERS_AT_FAULT.get(job.error.code),
    )
    return FineTuningJob(
        id=job.id,
        model=row.model,
        fine_tuned_model=row.fine_tuned_model if is_done else None,
        organization_id=job.owner,
        status=status,
        trainport=OwnStatus(status=job.status, status_reason=job.status_reason),
        error=error,
        training_file=row.training_file,
        validation_file=row.validation_file,
        result_files=[results.file_id_of(job.id)] * is_done,
        method=FineTuningMethod.model_validate(method),
        hyperparameters=Hyperparameters(**settings),
        seed=job.spec["seed"],
        metadata=row.labels,
        trained_tokens=_trained_tokens(session, job_id) if is_done else None,
        created_at=seconds(job.created_at),
        estimated_finish=None if left is None else int(time.time() + left),
        finished_at=seconds(job.finished_at) if job.finished_at else None,
    )


def _trained_tokens(session: Session, job_id: str) -> int:
    epochs = session.exec(select(col(EpochRow.record)).where(EpochRow.job_id == job_id))
    return sum(epoch.tokens or 0 for epoch in epochs)
