"""Keeps what a script writes: `trainport.script_files` says how it arrives.

Each content is stored once for a job, and all rows that have it share that file.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import delete, insert
from sqlalchemy import select as select_columns
from sqlmodel import Session, col

from trainport.protocol import ProjectFile, is_artifact_name
from trainport.resources import JobWarning
from trainport.script_files import UNFINISHED, FileSet, beside
from trainport_service import events
from trainport_service.database.change import Change
from trainport_service.errors import quoted
from trainport_service.storage import Upload
from trainport_service.tables import (
    ArrivalRow,
    ArtifactRow,
    AssignmentRow,
    InheritedRow,
    JobRow,
    ProjectFileRow,
)

_NAMES_PER_QUERY = 10_000  # SQLite binds at most 32,766 values.

Rows = dict[str, dict[str, Any]]
Named = type[ArtifactRow] | type[ProjectFileRow]


def find(
    session: Session, part: AssignmentRow, wanted: Collection[str] | None = None
) -> dict[str, Upload]:
    """The contents that the assignment can name, by SHA-256. The newest copy of each wins."""
    found: dict[str, Upload] = {}
    for table in (InheritedRow, ArtifactRow, ProjectFileRow, ArrivalRow):
        query = select_columns(col(table.file_id), col(table.sha256), col(table.size_bytes))
        query = query.where(col(table.job_id) == part.job_id)
        if table is ArrivalRow:
            query = query.where(col(ArrivalRow.assignment_id) == part.id)
        if wanted is not None:
            query = query.where(col(table.sha256).in_(wanted))
        found |= {row.sha256: Upload(*row) for row in session.connection().execute(query)}
    return found


def add_arrivals(change: Change, part: AssignmentRow, uploads: Sequence[Upload]) -> None:
    known = find(change.session, part, [upload.sha256 for upload in uploads])
    change.obsolete_files += [upload.file_id for upload in uploads if upload.sha256 in known]
    common = {"job_id": part.job_id, "assignment_id": part.id, "created_at": change.now}
    if rows := [common | vars(upload) for upload in uploads if upload.sha256 not in known]:
        change.session.connection().execute(insert(ArrivalRow), rows)


def drop_arrivals(change: Change, part: AssignmentRow) -> None:
    own = delete(ArrivalRow).filter_by(job_id=part.job_id, assignment_id=part.id)
    change.obsolete_files += change.session.connection().scalars(
        own.returning(col(ArrivalRow.file_id))
    )


def store(change: Change, job: JobRow, part: AssignmentRow, files: FileSet) -> list[str]:
    """Returns the contents that are missing. Unless there are none, nothing is changed."""
    known = find(change.session, part)
    if missing := sorted(files.contents - known.keys()):
        return missing
    artifacts, project = (_rows(change.session, t, job.id) for t in (ArtifactRow, ProjectFileRow))
    mirrored = {row["artifact"]: row["sha256"] for row in project.values()}
    saved_anew = {
        UNFINISHED + file.name
        for file in files.project or ()
        if file.is_kept and project.get(file.name, {}).get("sha256") != file.sha256
    }
    outputs = {
        name: row
        for name, row in artifacts.items()
        if mirrored.get(name) != row["sha256"] and name not in saved_anew
    } | {name: vars(known[sha256]) for name, sha256 in files.outputs.items()}

    listed = saved(change.session, job.id) if files.project is None else files.project
    names = beside(outputs, (file.name for file in listed if file.is_kept))
    for name in [name for name, artifact in names.items() if not is_artifact_name(artifact)]:
        del names[name]
        message = f"Left out {quoted(name)}: an output has its name. Give it a shorter one."
        events.warn(change, job, JobWarning(code="output_skipped", message=message))
    rows: Rows = {
        file.name: file.model_dump() | vars(known[file.sha256]) | {"artifact": names.get(file.name)}
        for file in listed
    }
    kept = {artifact: vars(known[rows[name]["sha256"]]) for name, artifact in names.items()}
    _replace(change, job, ProjectFileRow, project, rows)
    _replace(change, job, ArtifactRow, artifacts, outputs | kept)
    drop_arrivals(change, part)
    return []


def saved(session: Session, job_id: str) -> list[ProjectFile]:
    """The last version of the job's project folder."""
    return list(map(ProjectFile.model_validate, _rows(session, ProjectFileRow, job_id).values()))


def _rows(session: Session, table: Named, job_id: str) -> Rows:
    found = session.connection().execute(select_columns(table).filter_by(job_id=job_id))
    return {row["name"]: dict(row) for row in found.mappings()}


def _replace(
    change: Change, job: JobRow, table: Named, old: Rows, new: Mapping[str, Mapping[str, Any]]
) -> None:
    """Writes only the difference, as most files stay from one version to the next."""
    same = {name for name in new.keys() & old.keys() if new[name].items() <= old[name].items()}
    outdated, connection = [name for name in old if name not in same], change.session.connection()
    change.obsolete_files += [old[name]["file_id"] for name in outdated]
    for start in range(0, len(outdated), _NAMES_PER_QUERY):
        some = col(table.name).in_(outdated[start : start + _NAMES_PER_QUERY])
        connection.execute(delete(table).filter_by(job_id=job.id).where(some))
    common = {"job_id": job.id, "created_at": change.now}
    if rows := [{**row, **common, "name": name} for name, row in new.items() if name not in same]:
        connection.execute(insert(table), rows)
