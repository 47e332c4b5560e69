"""SQLite: one file, with a lock file and a reserve beside it."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError

from trainport_service.database.reserve import Reserve
from trainport_service.errors import CannotStart
from trainport_service.storage import is_full


class Sqlite:
    is_remote = False

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.name = str(self.path)
        self.reserve: Reserve | None = Reserve(self.path)

    @contextmanager
    def engines(self, readers: int, *, alone: bool) -> Iterator[tuple[Engine, Engine]]:
        with ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                if alone:
                    stack.enter_context(FileLock(f"{self.path}.lock", timeout=0))
                if alone and self.reserve and is_full(self.path.parent):
                    self.reserve.release()  # Even to read, SQLite makes two more files.
                # It holds secrets. SQLite gives its other files the mode of this one.
                with suppress(FileExistsError):
                    self.path.touch(0o600, exist_ok=False)
            except Timeout:
                raise CannotStart(
                    f"Another service is using {self.path}. Stop it, or give another --data-dir."
                ) from None
            except OSError as error:
                raise self.cannot_open(error) from None
            writer = _engine(self.path, "BEGIN IMMEDIATE", connections=1)
            reader = _engine(self.path, "BEGIN", connections=readers)
            stack.callback(writer.dispose)
            stack.callback(reader.dispose)
            yield writer, reader

    def migrating(self, writer: Engine) -> AbstractContextManager[Connection]:
        return writer.begin()

    def cannot_open(self, cause: BaseException) -> CannotStart:
        return CannotStart(
            f"The database {self.path} cannot be opened: {cause}. Fix that, or give another "
            "--data-dir."
        )

    def rejection(self, error: DBAPIError | CannotStart) -> None:
        return None


def _engine(path: Path, begin: str, *, connections: int) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        pool_size=connections,
        max_overflow=0,
        hide_parameters=True,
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
