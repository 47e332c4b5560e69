"""The sources in `script.inputs` that are no uploads: other jobs, and paths in the data root."""

from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, func, insert
from sqlalchemy import select as select_columns
from sqlmodel import Session, col, select

from trainport.protocol import MAX_SCRIPT_FILES, NamedFile
from trainport.refusal import Refusal, suggest
from trainport.resources import AT_REST
from trainport.script_spec import ScriptSpec
from trainport_service.data import data_root
from trainport_service.errors import quoted
from trainport_service.tables import ArtifactRow, InheritedRow, JobRow

MAX_INHERITED = 5 * MAX_SCRIPT_FILES
_NAMES_SUGGESTED = 1000


def check(session: Session, script: ScriptSpec, root: Path | None) -> None:
    total = 0
    for field, source in script.sources("job").items():
        if (total := total + _count_artifacts(session, field, source)) > MAX_INHERITED:
            detail = f"At most {MAX_INHERITED:,} artifacts can be inputs. Name some, as JOB/FOLDER."
            raise Refusal(field, detail)
    for field, source in script.sources("path").items():
        try:
            data_root.locate(root, source)
        except Refusal as refusal:
            advice = "In the command line and the client, a path of your own begins with `./`."
            raise Refusal(field, f"{refusal.message} {advice}") from None


def inherit(session: Session, job_id: str, script: ScriptSpec) -> None:
    """As with `init_from`, the job holds the files as they are now, whatever becomes of theirs."""
    rows: dict[str, dict[str, Any]] = {}
    for field, source in script.sources("job").items():
        _count_artifacts(session, field, source)
        found = session.connection().execute(select_columns(ArtifactRow).where(_named_by(source)))
        for row in found.mappings():
            name = f"{row['job_id']}/{row['name']}"
            rows[name] = {**row, "job_id": job_id, "name": name}
    if rows:
        session.connection().execute(insert(InheritedRow), list(rows.values()))


def inherited(session: Session, job_id: str) -> list[NamedFile]:
    rows = session.connection().execute(select_columns(InheritedRow).filter_by(job_id=job_id))
    return [NamedFile.model_validate(dict(row)) for row in rows.mappings()]


def _named_by(source: str) -> ColumnElement[bool]:
    job_id, _, name = source.partition("/")
    of_job, column = col(ArtifactRow.job_id) == job_id, col(ArtifactRow.name)
    is_inside = func.substr(column, 1, len(name) + 1) == f"{name}/"  # SQLite's LIKE ignores case.
    return of_job & ((column == name) | is_inside) if name else of_job


def _count_artifacts(session: Session, field: str, source: str) -> int:
    job_id, _, name = source.partition("/")
    status = session.exec(select(JobRow.status).where(JobRow.id == job_id)).first()
    if status is None:
        raise Refusal(field, f"There is no job {job_id}. GET /v1/jobs lists the jobs.")
    if status not in AT_REST:
        raise Refusal(field, f"{job_id} is {status}. Wait for its end, or pause it.")
    if found := session.exec(select(func.count()).where(_named_by(source))).one():
        return found
    others = select(ArtifactRow.name).where(ArtifactRow.job_id == job_id).limit(_NAMES_SUGGESTED)
    if names := session.exec(others).all():
        raise Refusal(field, f"{job_id} has no artifact {quoted(name)}. {suggest(name, names)}")
    raise Refusal(field, f"{job_id} has no artifacts. Name a job that has saved something.")
