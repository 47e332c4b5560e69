"""A file to tune on is two ordinary uploads: its bytes, and the dataset that was read from them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import select as select_columns
from sqlmodel import Session, col, select

from trainport.refusal import Refusal
from trainport_service.data import uploads
from trainport_service.database.change import Change
from trainport_service.errors import Rejection, quoted
from trainport_service.openai_protocol.repeats import Repeat
from trainport_service.openai_protocol.replies import FileObject, seconds
from trainport_service.storage import Upload
from trainport_service.tables import DatasetRow, UserFileRow

_STATUSES = {"processing": "uploaded", "ready": "processed"}
_DATASET_GONE = "The dataset that was read from it has been deleted. Upload the file again."
_FILES = (
    select_columns(
        UserFileRow, col(DatasetRow.status), col(DatasetRow.error), col(DatasetRow.facts)
    )
    .outerjoin(DatasetRow, col(DatasetRow.id) == UserFileRow.dataset_id)
    .where(col(UserFileRow.dataset_id).is_not(None))
)


def add(
    change: Change, sent: uploads.Sent, upload: Upload, repeat: Repeat
) -> tuple[str, str, bool]:
    """The ids of the file and of its dataset, and whether they are new."""
    if since := repeat.since():
        same = select(UserFileRow).filter_by(owner=sent.owner, request_sha256=sent.request_sha256)
        recent = same.where(UserFileRow.created_at >= since).order_by(col(UserFileRow.id).desc())
        if (earlier := change.session.exec(recent).first()) and earlier.dataset_id:
            change.obsolete_files.append(upload.file_id)
            return earlier.id, earlier.dataset_id, False
    row = change.session.get_one(UserFileRow, uploads.add_file(change, sent, upload).id)
    if row.dataset_id:
        return row.id, row.dataset_id, False
    row.dataset_id, _ = uploads.add_dataset(change, replace(sent, idempotency_key=None), None)
    return row.id, row.dataset_id, True


def delete(change: Change, file_id: str) -> None:
    dataset_id = find(change.session, file_id).dataset_id
    if dataset_id and change.session.get(DatasetRow, dataset_id):
        uploads.delete_dataset(change, dataset_id)
    uploads.delete_file(change, file_id)


def find(session: Session, file_id: str) -> UserFileRow:
    """Never weights or a bundle of code, whose content no route gives back."""
    row = session.get(UserFileRow, file_id)
    if row is None or row.dataset_id is None:
        raise no_such_file(file_id)
    return row


def no_such_file(file_id: str) -> Rejection:
    detail = f"There is no file {quoted(file_id)}. GET /openai/v1/files lists the files."
    return Rejection(404, "not_found", detail)


def dataset_of(session: Session, field: str, given: str) -> str:
    """For a job's `training_file` or `validation_file`."""
    try:
        dataset_id = given if given.startswith("ds_") else str(find(session, given).dataset_id)
    except Rejection as rejection:
        raise Refusal(field, rejection.detail) from None
    if not session.exec(select(DatasetRow.id).where(DatasetRow.id == dataset_id)).first():
        raise Refusal(field, "There is no such dataset." if given == dataset_id else _DATASET_GONE)
    return dataset_id


def show(session: Session, file_id: str) -> FileObject | None:
    found = _described(session, _FILES.where(col(UserFileRow.id) == file_id))
    return found[0] if found else None


def listed(session: Session, after: str | None, limit: int, order: str) -> Sequence[FileObject]:
    return _described(session, paged(_FILES, col(UserFileRow.id), after, order).limit(limit))


def paged(query: Any, ids: Any, after: str | None, order: str = "desc") -> Any:
    if after:
        query = query.where(ids < after if order == "desc" else ids > after)
    return query.order_by(ids.desc() if order == "desc" else ids)


def _described(session: Session, query: Any) -> list[FileObject]:
    def details(row: Any) -> str | None:
        if row.status is None or row.error:
            return str(row.error.message) if row.error else _DATASET_GONE
        return " ".join(warning.message for warning in row.facts.warnings) or None

    return [
        FileObject.model_validate(
            {
                "id": row.id,
                "bytes": row.size_bytes,
                "created_at": seconds(row.created_at),
                "filename": row.name,
                "purpose": "fine-tune",
                "status": _STATUSES.get(row.status, "error"),
                "status_details": details(row),
            }
        )
        for row in session.connection().execute(query)
    ]
