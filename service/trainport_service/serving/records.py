"""Endpoints and their versions in the database."""

from collections.abc import Sequence
from dataclasses import asdict

from sqlmodel import Session, col, delete, func, select

from trainport.endpoints import MAX_ENDPOINTS, MAX_VERSIONS
from trainport.refusal import Refusal
from trainport_service.database.change import Change
from trainport_service.errors import Rejection, no_such
from trainport_service.jobs import results
from trainport_service.serving.state import Deployment, Target
from trainport_service.storage import Upload
from trainport_service.tables import EndpointRow, VersionFileRow, VersionRow


def find(session: Session, name: str) -> EndpointRow:
    if row := session.get(EndpointRow, name):
        return row
    raise no_such("endpoint", name)


def find_or_room(session: Session, name: str) -> EndpointRow | None:
    row = session.get(EndpointRow, name)
    if not row and session.exec(select(func.count(col(EndpointRow.name)))).one() >= MAX_ENDPOINTS:
        detail = f"There are {MAX_ENDPOINTS:,} endpoints, which is the limit. Delete one."
        raise Rejection(409, "too_many_endpoints", detail)
    return row


def versions(session: Session, name: str | None = None) -> Sequence[VersionRow]:
    """Of one endpoint or of all, newest first."""
    query = select(VersionRow).order_by(col(VersionRow.version).desc())
    return session.exec(query if name is None else query.where(VersionRow.endpoint == name)).all()


def deployment(
    session: Session, name: str, version: int | None
) -> tuple[Deployment, VersionRow, dict[str, Upload]]:
    """Of this version, or else of the present one."""
    endpoint = find(session, name)
    number = version or endpoint.version
    row = session.get(VersionRow, {"endpoint": name, "version": number})
    if row is None:
        kept = ", ".join(str(each.version) for each in versions(session, name))
        raise Refusal("version", f"There is no version {number}. Give one of {kept}.")
    found = Deployment(name, endpoint.owner, number, endpoint.devices, endpoint.idle_seconds)
    return found, row, _files(session, name, number)


def version_before(session: Session, name: str) -> int:
    """The one that the present one replaced, and so none that had been rolled back by then."""
    present = find(session, name).version
    replaced = {row.version: row.replaced for row in versions(session, name)}
    if (earlier := replaced[present]) and earlier in replaced:
        return earlier
    detail = f"The endpoint keeps no version before {present}. Give a `version`, or PUT a job."
    raise Rejection(409, "no_earlier_version", detail)


def version_for(session: Session, name: str, target: Target) -> int:
    """The present one if it has these very weights, so that a PUT is safe to repeat."""
    if (endpoint := session.get(EndpointRow, name)) is None:
        return 1
    _, row, files = deployment(session, name, None)
    hashes = [{key: each.sha256 for key, each in own.items()} for own in (files, target.files)]
    if row.job_id == target.job_id and hashes[0] == hashes[1]:
        return endpoint.version
    return versions(session, name)[0].version + 1


def switch(change: Change, target: Target) -> None:
    """Make this the present version, and first the endpoint and the version if they are new."""
    session, wanted = change.session, target.endpoint
    assert wanted is not None
    endpoint = find_or_room(session, wanted.name)
    replaced = endpoint.version if endpoint else None
    if endpoint is None:
        session.add(EndpointRow(**asdict(wanted), created_at=change.now, updated_at=change.now))
    else:
        endpoint.sqlmodel_update(asdict(wanted) | {"updated_at": change.now})
    kept = versions(session, wanted.name)
    if all(row.version != wanted.version for row in kept):
        _add_version(change, wanted, target, replaced)
        for row in kept[MAX_VERSIONS - 1 :]:
            _forget(change, row)
    change.log_lines.append(
        f"endpoint {wanted.name} serves version {wanted.version}, of {target.job_id}"
    )


def remove(change: Change, name: str) -> None:
    for row in versions(change.session, name):
        _forget(change, row)
    change.session.delete(find(change.session, name))
    change.log_lines.append(f"endpoint {name} is deleted")


def _add_version(change: Change, wanted: Deployment, target: Target, replaced: int | None) -> None:
    session = change.session
    file_ids = {file.file_id for file in target.files.values()}
    present = {row.file_id for row in results.model_files(session, target.job_id)}
    if not present <= file_ids or results.unshared(session, list(file_ids)):
        detail = "The job's files changed while its model was loaded. Send this again."
        raise Rejection(409, "model_replaced", detail)
    session.add(
        VersionRow(
            endpoint=wanted.name,
            version=wanted.version,
            replaced=replaced,
            job_id=target.job_id,
            kind=target.metadata.inputs.kind,
            runs_code=target.runs_code,
            created_at=change.now,
        )
    )
    session.add_all(
        VersionFileRow(endpoint=wanted.name, version=wanted.version, name=name, **asdict(file))
        for name, file in target.files.items()
    )


def _forget(change: Change, row: VersionRow) -> None:
    files = _files(change.session, row.endpoint, row.version)
    change.obsolete_files += [file.file_id for file in files.values()]
    change.session.exec(
        delete(VersionRow).where(
            col(VersionRow.endpoint) == row.endpoint, col(VersionRow.version) == row.version
        )
    )


def _files(session: Session, name: str, version: int) -> dict[str, Upload]:
    query = select(VersionFileRow).where(
        VersionFileRow.endpoint == name, VersionFileRow.version == version
    )
    return {
        row.name: Upload(row.file_id, row.sha256, row.size_bytes) for row in session.exec(query)
    }
