"""Opens the database: for the one service that may run on it, or for a program beside that."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlmodel import select

from trainport.extras import how_to_get
from trainport.settings import ServiceSettings
from trainport_service.database.backends import Backend
from trainport_service.database.backends.sqlite import Sqlite
from trainport_service.errors import CannotStart
from trainport_service.storage import folder_of, installation_folders
from trainport_service.tables import InstallationRow, JobRow

READERS = 4
"""The threads that read. One more connection is the event loop's own."""
RESTORING = "restore.unfinished"
"""Lies in the data folder until a restore is whole."""
_MIGRATIONS = Path(__file__).parents[1] / "migrations"


@dataclass(frozen=True)
class Database:
    writer: Engine
    """For one thread at a time, so that writes queue in order and never meet a lock."""
    reader: Engine
    """Each transaction sees one snapshot, and blocks no writer."""
    backend: Backend


@contextmanager
def open_database(settings: ServiceSettings) -> Iterator[Database]:
    """For the service: shuts out a second one, and brings the schema up to date."""
    with _opened(settings, alone=True) as database:
        with (
            _explained(database.backend),
            database.backend.migrating(database.writer) as connection,
        ):
            refuse_files_of_another(settings, connection)
            migrate(connection)
        yield database


@contextmanager
def visit_database(settings: ServiceSettings) -> Iterator[Database]:
    """For another program, whether or not a service runs.

    It makes the tables if there are none, and upgrades older ones only if no service is using them.
    """
    with connect(settings, alone=False) as database, database.reader.connect() as connection:
        is_outdated = schema_of(connection) not in (None, newest_schema())
    if is_outdated:
        with suppress(CannotStart), open_database(settings):
            pass
    with connect(settings, alone=False) as database:
        with database.backend.migrating(database.writer) as connection:
            schema = schema_of(connection)
            # With a URL, the data folder need not be the service's.
            if schema is None or settings.database_url is None:
                refuse_files_of_another(settings, connection)
            if schema is None:
                migrate(connection)
            elif schema != newest_schema():
                raise CannotStart(
                    f"{database.backend.name} has the schema of an older release. Stop that "
                    "release's service and start this one's, which upgrades it."
                )
            folder = _folder_of(settings, connection)
        if schema is None:  # So that the first start, too, notices if the URL is forgotten.
            with suppress(OSError):
                folder.mkdir(parents=True)
        yield database


@contextmanager
def connect(settings: ServiceSettings, *, alone: bool) -> Iterator[Database]:
    """The database as it is, with any schema or none. Its errors become `CannotStart`."""
    with _opened(settings, alone=alone) as database, _explained(database.backend):
        yield database


def refuse_files_of_another(settings: ServiceSettings, connection: Connection | None) -> None:
    """The wrong database would pass for the service's: open to all, with keys that do not work,
    and with backups that hold nothing. `connection` is None for one that does not exist."""
    others = installation_folders(settings.data_dir)
    if connection and schema_of(connection) and (own := _folder_of(settings, connection)) in others:
        # Release 0.1.0 let two databases share a folder. Its default one may be a stray.
        if settings.database_url or connection.scalar(select(JobRow.id).limit(1)):
            return
        others.remove(own)
    if others:
        raise CannotStart(
            f"{others[0]} belongs to another database. Give the --database-url that the service "
            "had, or none if it had none; or give another --data-dir to begin afresh. If that "
            "database was made by mistake, as when the URL is forgotten, remove this folder."
        )


def _folder_of(settings: ServiceSettings, connection: Connection) -> Path:
    return folder_of(settings.data_dir, connection.scalars(select(InstallationRow.id)).one())


def backend_of(settings: ServiceSettings) -> Backend:
    if settings.database_url is None:
        return Sqlite(settings.data_dir / "service.db")
    advice = (
        "Give --database-url as postgresql://USER:PASSWORD@HOST/NAME or sqlite:////path/to/file.db"
        ", or leave it out."
    )
    try:
        url = make_url(settings.database_url)
    except (ArgumentError, ValueError):
        raise CannotStart(f"The database URL is not a URL. {advice}") from None
    if url.get_backend_name() in ("postgresql", "postgres"):
        if find_spec("psycopg") is None:
            raise CannotStart(f"PostgreSQL needs {how_to_get('postgres', where='the service')}.")
        from trainport_service.database.backends.postgres import Postgres

        return Postgres(url)
    if url.get_backend_name() != "sqlite":
        raise CannotStart(f"{url.get_backend_name()} is not supported. {advice}")
    if not url.database or url.database == ":memory:" or url.query:
        raise CannotStart(f"An SQLite database must be a plain file, with no options. {advice}")
    return Sqlite(Path(url.database).expanduser())


def schema_of(connection: Connection) -> str | None:
    """The database's revision, which this release knows; None if it has no tables yet."""
    revision = MigrationContext.configure(connection).get_current_revision()
    if revision is not None:
        require_known(revision, "The database")
    return revision


def require_known(revision: str, what: str) -> None:
    if revision not in {script.revision for script in _scripts().walk_revisions()}:
        raise CannotStart(
            f"{what} was written by a newer release of Trainport (schema {revision}). "
            "Upgrade Trainport."
        )


def newest_schema() -> str | None:
    return _scripts().get_current_head()


def migrate(connection: Connection, revision: str = "head") -> None:
    schema_of(connection)
    command.upgrade(_config(connection), revision)


@contextmanager
def _opened(settings: ServiceSettings, *, alone: bool) -> Iterator[Database]:
    backend = backend_of(settings)
    with ExitStack() as stack:
        with _explained(backend):
            if (settings.data_dir / RESTORING).exists():
                raise CannotStart(
                    f"A restore into {settings.data_dir} has not finished. If it was interrupted, "
                    "empty the folder and restore again."
                )
            writer, reader = stack.enter_context(backend.engines(READERS + 1, alone=alone))
        yield Database(writer, reader, backend)


@contextmanager
def _explained(backend: Backend) -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        raise backend.cannot_open(error.orig or error) from None


def _scripts() -> ScriptDirectory:
    return ScriptDirectory.from_config(_config(None))


def _config(connection: Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    return config
