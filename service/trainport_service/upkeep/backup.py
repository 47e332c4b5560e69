"""Copies the database and the stored files as of one moment, whether or not a service runs."""

from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import text
from sqlmodel import Session

from trainport.files import sync_to_disk
from trainport.settings import LOCAL, ServiceSettings
from trainport.version import __version__
from trainport_service.database.backends.sqlite import Sqlite
from trainport_service.database.opening import (
    Database,
    backend_of,
    connect,
    newest_schema,
    refuse_files_of_another,
    schema_of,
)
from trainport_service.database.store import recorded_files
from trainport_service.errors import CannotStart
from trainport_service.tables import InstallationRow, Row
from trainport_service.upkeep import backup_hold, rows
from trainport_service.upkeep.contents import FORMAT, Contents, Part, copy, filling
from trainport_service.upkeep.places import Place, open_place

_ADVICE = "Give the --data-dir and --database-url that the service has."


def back_up(settings: ServiceSettings, target: Path) -> Contents:
    data_dir, backend = settings.data_dir, backend_of(settings)
    if isinstance(backend, Sqlite) and not backend.path.is_file():
        raise CannotStart(f"There is no database {backend.path}. {_ADVICE}")
    if not data_dir.is_dir():
        raise CannotStart(f"There is no folder {data_dir}. {_ADVICE}")
    if target.resolve().is_relative_to(data_dir.resolve() / "files"):
        raise CannotStart(f"The service clears out {data_dir / 'files'}. Give another folder.")
    with (
        connect(settings, alone=False) as database,
        filling(target, "Give a new folder for each backup."),
    ):
        contents = _copy_all(database, settings, target)
        sync_to_disk(target / "files")
        contents.write(target)
    return contents


def _copy_all(database: Database, settings: ServiceSettings, target: Path) -> Contents:
    data_dir = settings.data_dir
    (target / "tables").mkdir()
    with backup_hold.hold(data_dir) as snapshot_is_taken:
        with Session(database.reader) as session:
            connection = session.connection()
            revision = schema_of(connection)
            if revision is None:
                raise CannotStart(f"{database.backend.name} has no tables. {_ADVICE}")
            refuse_files_of_another(settings, connection)
            # An older schema has no `storage`.
            known = connection.execute(text(f"SELECT * FROM {InstallationRow.__tablename__}")).one()
            installation = known.id
            taken_at = datetime.now(UTC)
            snapshot_is_taken()
            place = open_place(getattr(known, "storage", LOCAL), data_dir, installation)
            # Which files an older schema records is not known here. A start sweeps the rest.
            is_current = revision == newest_schema()
            recorded = recorded_files(session) if is_current else None
            file_ids = place.whole_names() if recorded is None else recorded
            if not place.is_used() and recorded != set():
                raise CannotStart(f"The database's files, {place.url}, are not there. {_ADVICE}")
            tables = {
                table.name: rows.dump(connection, table, rows.path_of(target, table.name))
                for table in rows.tables_in(connection)
                if table.name in Row.metadata.tables or not is_current
            }
        files = _copy_files(place, file_ids, target / "files")
    return Contents(
        format=FORMAT,
        version=__version__,
        schema_revision=revision,
        installation=installation,
        taken_at=taken_at,
        tables=tables,
        files=files,
        missing=sorted((recorded or set()) - files.keys()),
    )


def _copy_files(place: Place, file_ids: set[str], target: Path) -> dict[str, Part]:
    copied = {}
    for file_id in sorted(file_ids):
        try:
            source = place.open(file_id)
        except FileNotFoundError:
            continue
        with source:
            copied[file_id] = copy(source, target / file_id)
    return copied
