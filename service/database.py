"""Opens the database, for this process alone, and brings its schema up to date."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from service.errors import CannotStart
from trainport.settings import ServiceSettings

READERS = 4
_MIGRATIONS = Path(__file__).with_name("migrations")


@dataclass(frozen=True)
class Database:
    writer: Engine
    """For one thread at a time, so that writes queue in order and never meet a lock."""
    reader: Engine
    """Each transaction sees one snapshot, and blocks no writer."""


@contextmanager
def open_database(settings: ServiceSettings) -> Iterator[Database]:
    path = _file_of(settings)
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(f"{path}.lock", timeout=0))
            writer = _engine(path, "BEGIN IMMEDIATE", connections=1)
            reader = _engine(path, "BEGIN", connections=READERS)
            stack.callback(writer.dispose)
            stack.callback(reader.dispose)
            with writer.begin() as connection:
                _migrate(connection, path)
        except Timeout:
            raise CannotStart(
                f"Another service is using {path}. Stop it, or give another --data-dir."
            ) from None
        except (OSError, DBAPIError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            raise CannotStart(
                f"The database {path} cannot be opened: {cause}. Mend that, or give another "
                "--data-dir."
            ) from None
        yield Database(writer, reader)


def _file_of(settings: ServiceSettings) -> Path:
    if settings.database_url is None:
        return (settings.data_dir / "service.db").resolve()
    mend = "Give --database-url as sqlite:////path/to/file.db, or leave it out."
    try:
        url = make_url(settings.database_url)
    except (ArgumentError, ValueError):
        raise CannotStart(f"The database URL is not a URL. {mend}") from None
    if url.get_backend_name() != "sqlite":
        raise CannotStart(f"{url.get_backend_name()} is not supported yet, only SQLite. {mend}")
    if not url.database or url.database == ":memory:" or url.query:
        raise CannotStart(f"The database must be a plain file, with no options. {mend}")
    return Path(url.database).expanduser().resolve()


def _engine(path: Path, begin: str, *, connections: int) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        pool_size=connections,
        max_overflow=0,
        # The driver's own BEGIN comes too late. The timeout is for other programs' locks.
        connect_args={"isolation_level": None, "timeout": 60},
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin_transaction(connection: Connection) -> None:
        connection.exec_driver_sql(begin)

    return engine


def _migrate(connection: Connection, path: Path) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    current = MigrationContext.configure(connection).get_current_revision()
    if current is not None and current not in known:
        raise CannotStart(
            f"{path} was written by a newer release of Trainport (schema {current}). "
            "Upgrade Trainport, or give another --data-dir."
        )
    command.upgrade(config, "head")
