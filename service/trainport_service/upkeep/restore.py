"""Fills an empty data folder and an empty database, of either kind, from a backup."""

from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path

from sqlalchemy import Connection, inspect
from sqlmodel import Session, col, func, select, update

from trainport.files import sha256_of, sync_to_disk
from trainport.protocol import Exited
from trainport.resources import JobWarning
from trainport.settings import LOCAL, ServiceSettings
from trainport_service import events, queue
from trainport_service.cluster import workers
from trainport_service.database.change import Change
from trainport_service.database.opening import RESTORING, connect, migrate, require_known
from trainport_service.errors import CannotStart
from trainport_service.groups import life
from trainport_service.storage import folder_of
from trainport_service.storage.bucket import Bucket, BucketAway
from trainport_service.storage.opening import require_unused
from trainport_service.tables import AssignmentRow, InstallationRow, JobRow
from trainport_service.upkeep import rows
from trainport_service.upkeep.contents import Contents, copy, damaged, filling, read_contents
from trainport_service.webhooks import deliveries


def restore(settings: ServiceSettings, backup: Path) -> Contents:
    contents, data_dir = read_contents(backup), settings.data_dir
    require_known(contents.schema_revision, "The backup")
    for name, part in contents.tables.items():
        path = rows.path_of(backup, name)
        if not path.is_file() or sha256_of(path) != part.sha256:
            raise damaged(path)
    with (
        filling(data_dir, "Move it aside, or give another --data-dir."),
        connect(settings, alone=True) as database,
        ExitStack() as undo,
    ):
        (data_dir / RESTORING).touch()
        sync_to_disk(data_dir)
        with database.reader.connect() as connection:
            if inspect(connection).get_table_names():
                raise CannotStart(
                    f"{database.backend.name} is not empty. A restore overwrites nothing: make a "
                    "new database, and give that as --database-url."
                )
        folder = folder_of(data_dir, contents.installation)
        folder.mkdir()
        if settings.storage == LOCAL:
            _copy_files(contents, backup / "files", folder)
        else:
            bucket = Bucket(settings.storage, contents.installation)
            require_unused(bucket)
            undo.callback(_clear, bucket)
            _send_files(contents, backup / "files", bucket)
        with database.backend.migrating(database.writer) as connection:
            _load_tables(connection, contents, backup)
            place = update(InstallationRow).values(storage=settings.storage, spare_storage=None)
            connection.execute(place)
            _release_attempts(connection, contents.taken_at)
        undo.pop_all()
    (data_dir / RESTORING).unlink()
    sync_to_disk(data_dir)
    return contents


def _copy_files(contents: Contents, source: Path, target: Path) -> None:
    for file_id, part in contents.files.items():
        path = source / file_id
        if not path.is_file():
            raise damaged(path)
        with path.open("rb") as file:
            if copy(file, target / file_id) != part:
                raise damaged(path)
    sync_to_disk(target)
    sync_to_disk(target.parent)


def _send_files(contents: Contents, source: Path, bucket: Bucket) -> None:
    bucket.mark()
    for file_id, part in contents.files.items():
        path = source / file_id
        if not path.is_file() or sha256_of(path) != part.sha256:
            raise damaged(path)
        with path.open("rb") as file:
            bucket.put(file_id, file)


def _clear(bucket: Bucket) -> None:
    with suppress(BucketAway):  # Then the next restore finds the place used, and says so.
        bucket.clear()


def _load_tables(connection: Connection, contents: Contents, backup: Path) -> None:
    """Into the schema that they were taken from, which the migrations then bring up to date."""
    migrate(connection, contents.schema_revision)
    tables = rows.tables_in(connection)
    for table in reversed(tables):
        connection.execute(table.delete())  # What the migrations put in.
    for table in tables:
        if table.name not in contents.tables:
            raise damaged(rows.path_of(backup, table.name))
        rows.load(connection, table, rows.path_of(backup, table.name))
    if connection.dialect.name == "postgresql":
        # It alters no table whose foreign keys are yet to be checked.
        connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
        connection.exec_driver_sql("SET CONSTRAINTS ALL DEFERRED")
        for table in tables:  # Or it plans for empty tables at first.
            connection.exec_driver_sql(f'ANALYZE "{table.name}"')
    migrate(connection)


def _release_attempts(connection: Connection, taken_at: datetime) -> None:
    """End the attempts that were running, as no fault of their jobs, and as of the backup's time.

    A worker that still runs one is ahead of what was restored. It is told to drop it.
    """
    with Session(connection) as session:
        queued = session.exec(select(func.count()).where(JobRow.status == "queued")).one()
        change = Change(session, taken_at, queued)
        message = (
            f"The service was restored from its backup of {taken_at:%Y-%m-%d %H:%M:%S} UTC, "
            "so what this job did after its last checkpoint before then is void."
        )
        for job in session.exec(select(JobRow).where(JobRow.status == "running")).all():
            events.warn(change, job, JobWarning(code="restored", message=message))
        still_open = select(AssignmentRow).where(col(AssignmentRow.finished_at).is_(None))
        for assignment in session.exec(still_open).all():
            if assignment.finished_at is None:
                queue.finish(change, assignment, Exited(outcome="stopped"))
        for worker in workers.online(session):
            worker.online = False
        life.advance(change)
        events.store(change)
        deliveries.record(change)
        session.flush()
