"""The records of users' datasets and files."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any, Self, TypeVar

from sqlalchemy import select as select_columns
from sqlmodel import Session, col, select

from trainport.data_resources import (
    VALUES_SHOWN,
    Dataset,
    DatasetColumn,
    DatasetError,
    DatasetFacts,
    File,
    FileRequest,
)
from trainport.manifest import Column, Manifest
from trainport.resources import ENDED
from trainport_service.database.change import Change
from trainport_service.database.ids import next_id
from trainport_service.errors import Rejection, key_reused, no_such
from trainport_service.storage import Upload
from trainport_service.tables import DatasetRow, InputRow, JobRow, UserFileRow

Uploaded = TypeVar("Uploaded", DatasetRow, UserFileRow)

# Without the manifest, which may run to megabytes.
_DATASETS = select_columns(
    *(col(getattr(DatasetRow, name)) for name in DatasetRow.model_fields if name != "manifest")
)


@dataclass(frozen=True)
class Sent:
    """Who sent what. These are columns of `UploadRow`."""

    owner: str
    name: str
    idempotency_key: str | None
    request_sha256: str

    @classmethod
    def of(
        cls, owner: str, key: str | None, asked: FileRequest, filename: str, sha256: str
    ) -> Self:
        # Without defaults, so that an option of a later release does not change it.
        request = filename + sha256 + asked.model_dump_json(exclude_defaults=True)
        return cls(owner, asked.name or filename, key, hashlib.sha256(request.encode()).hexdigest())


def add_dataset(
    change: Change, sent: Sent, path: str | None, url: str | None = None
) -> tuple[str, bool]:
    """The dataset's id, and whether it is new. To repeat one that has failed is to try again."""
    if earlier := _sent_before(change.session, DatasetRow, sent):
        if earlier.status != "failed":
            return earlier.id, False
        delete_dataset(change, earlier.id)
        change.session.flush()
    dataset_id = next_id(change, DatasetRow, "ds")
    change.session.add(
        DatasetRow(id=dataset_id, path=path, url=url, created_at=change.now, **asdict(sent))
    )
    return dataset_id, True


def complete_dataset(
    change: Change, dataset_id: str, manifest: Manifest, file_ids: dict[str, str], stamp: str | None
) -> None:
    row = change.session.get(DatasetRow, dataset_id)
    if row is None:
        change.obsolete_files += file_ids.values()
        return
    row.status, row.manifest, row.facts = "ready", manifest, _facts(manifest)
    row.file_ids, row.stamp = file_ids, stamp
    change.woken.add(("status", row.id))
    change.log_lines.append(f"{row.id} is ready")


def fail_dataset(change: Change, dataset_id: str, error: DatasetError) -> None:
    if row := change.session.get(DatasetRow, dataset_id):
        row.status, row.error = "failed", error
        change.woken.add(("status", row.id))
        change.log_lines.append(f"{row.id} is failed ({error.code!r})")


def fail_unfinished(change: Change) -> None:
    """For the start of the service, when nothing is being read."""
    message = "The service stopped while it was reading this. Delete it and send it again."
    unfinished = select(DatasetRow.id).where(DatasetRow.status == "processing")
    for dataset_id in change.session.exec(unfinished).all():
        fail_dataset(change, dataset_id, DatasetError(code="interrupted", message=message))


def delete_dataset(change: Change, dataset_id: str) -> None:
    row = change.session.get(DatasetRow, dataset_id)
    if row is None:
        raise no_such("dataset", dataset_id)
    _delete(change, row, list(row.file_ids.values()))
    change.woken.add(("status", row.id))


def dataset(session: Session, dataset_id: str) -> Dataset:
    row = session.connection().execute(_DATASETS.where(col(DatasetRow.id) == dataset_id)).first()
    if row is None:
        raise no_such("dataset", dataset_id)
    return _describe(row)


def datasets(session: Session, after: str | None, limit: int) -> list[Dataset]:
    query = _newest_first(_DATASETS, DatasetRow, after, limit)
    return [_describe(row) for row in session.connection().execute(query)]


def add_file(change: Change, sent: Sent, upload: Upload) -> File:
    if row := _sent_before(change.session, UserFileRow, sent):
        change.obsolete_files.append(upload.file_id)
    else:
        file_id = next_id(change, UserFileRow, "file")
        row = UserFileRow(id=file_id, created_at=change.now, **asdict(sent), **asdict(upload))
        change.session.add(row)
    return File.model_validate(row, from_attributes=True)


def delete_file(change: Change, file_id: str) -> None:
    row = _file_row(change.session, file_id)
    _delete(change, row, [row.file_id])


def file(session: Session, file_id: str) -> File:
    return File.model_validate(_file_row(session, file_id), from_attributes=True)


def files(
    session: Session, after: str | None, limit: int, copies_of: tuple[str, str] | None = None
) -> list[File]:
    """`copies_of` is an owner and a SHA-256."""
    query = select(UserFileRow)
    if copies_of:
        query = query.where(UserFileRow.owner == copies_of[0], UserFileRow.sha256 == copies_of[1])
    rows = session.exec(_newest_first(query, UserFileRow, after, limit))
    return [File.model_validate(row, from_attributes=True) for row in rows]


def file_ids(session: Session) -> list[str]:
    """The stored files of all datasets and files."""
    of_datasets = session.exec(select(col(DatasetRow.file_ids)))
    return [
        *(file_id for by_name in of_datasets for file_id in by_name.values()),
        *session.exec(select(UserFileRow.file_id)),
    ]


def _sent_before(session: Session, table: type[Uploaded], sent: Sent) -> Uploaded | None:
    if sent.idempotency_key is None:
        return None
    same_key = select(table).filter_by(owner=sent.owner, idempotency_key=sent.idempotency_key)
    earlier = session.exec(same_key).first()
    if earlier and earlier.request_sha256 != sent.request_sha256:
        raise key_reused(earlier.id)
    return earlier


def _newest_first(
    query: Any, table: type[DatasetRow | UserFileRow], after: str | None, limit: int
) -> Any:
    older = [] if after is None else [col(table.id) < after]
    return query.where(*older).order_by(col(table.id).desc()).limit(limit)


def _file_row(session: Session, file_id: str) -> UserFileRow:
    if row := session.get(UserFileRow, file_id):
        return row
    raise no_such("file", file_id)


def _delete(change: Change, row: DatasetRow | UserFileRow, stored: list[str]) -> None:
    users = (
        select(JobRow.id, JobRow.status)
        .join(InputRow, col(InputRow.job_id) == JobRow.id)
        .where(InputRow.input_id == row.id, col(JobRow.status).not_in(ENDED))
    )
    if user := change.session.exec(users.limit(1)).first():
        detail = f"{user[0]} is {user[1]} and uses {row.id}. Cancel it, or wait for its end."
        raise Rejection(409, "in_use", detail)
    change.session.delete(row)
    change.obsolete_files += stored
    change.log_lines.append(f"{row.id} is deleted")


def _describe(row: Any) -> Dataset:
    return Dataset.model_validate(row._asdict() | dict(row.facts))


def _facts(manifest: Manifest) -> DatasetFacts:
    images, arrays = manifest.images, manifest.arrays
    labels = arrays and arrays.y and (_few(arrays.y) if arrays.y.whole else arrays.y.values)
    return DatasetFacts(
        kind=manifest.kind,
        layout=manifest.layout,
        rows=manifest.rows,
        size_bytes=manifest.size_bytes,
        columns=list(map(_column, manifest.columns)),
        classes=manifest.classes or labels or None,
        held_out_rows=images.held_out_rows if images else None,
        image_size=[images.width, images.height] if images else None,
        shape=arrays.x_shape[1:] if arrays else None,
        in_place=manifest.fingerprint is not None,
        warnings=manifest.warnings,
    )


def _column(column: Column) -> DatasetColumn:
    time_of_day = bool(column.spelling and column.spelling.time_of_day)
    shown = {"values": _few(column), "time_of_day": time_of_day}
    return DatasetColumn.model_validate(dict(column) | shown)


def _few(column: Column) -> list[int] | list[str] | None:
    return column.values if column.distinct <= VALUES_SHOWN and column.type != "text" else None
