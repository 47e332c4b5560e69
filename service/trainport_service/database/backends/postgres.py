"""PostgreSQL, set up to behave as SQLite does: 64-bit integers, text in the order of its bytes.

The service's advisory lock is held by the very connection that writes. So when that connection is
lost, nothing can be written until a new one has won the lock again.
"""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psycopg
from psycopg.types.string import StrDumperUnknown
from sqlalchemy import (
    URL,
    Column,
    Connection,
    Engine,
    Integer,
    String,
    TypeDecorator,
    create_engine,
    event,
)
from sqlalchemy.dialects.postgresql.base import PGDDLCompiler, PGTypeCompiler
from sqlalchemy.exc import ArgumentError, DBAPIError

from trainport_service.database.backends import DatabaseAway
from trainport_service.database.reserve import Reserve
from trainport_service.errors import CannotStart, Rejection

_SERVICE_LOCK = int.from_bytes(b"trainpor")
_MIGRATION_LOCK = _SERVICE_LOCK + 1
# Both ends notice within half a minute that the other has vanished. The URL may say otherwise.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}
_SESSION = """
    SET TIME ZONE 'UTC'; SET jit = off; SET idle_session_timeout = 0;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3
"""


class Postgres:
    is_remote = True
    reserve: Reserve | None = None

    def __init__(self, url: URL) -> None:
        if "@" in f"{url.host}{url.database}{list(url.query)}":
            # What follows the first @ would be shown in messages as the host.
            raise CannotStart("The database URL has a second @. In a password, write it as %40.")
        self._url = url.set(drivername="postgresql+psycopg", query=_DEFAULTS | dict(url.query))
        self.name = f"The PostgreSQL database {url.database or url.username or ''}".strip()
        self._writer_name = f"trainport writer {secrets.token_hex(8)}"

    @contextmanager
    def engines(self, readers: int, *, alone: bool) -> Iterator[tuple[Engine, Engine]]:
        with ExitStack() as stack:
            writer = self._engine(self._writer_name, pool_size=1, isolation_level="READ COMMITTED")
            reader = self._engine(
                "trainport reader",
                pool_size=readers,
                pool_pre_ping=True,
                isolation_level="REPEATABLE READ",
            )
            stack.callback(writer.dispose)
            stack.callback(reader.dispose)
            if alone:
                event.listen(writer, "connect", self._lock)
            with writer.connect() as connection:
                encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
            if encoding != "UTF8":
                raise CannotStart(
                    f"{self.name} has the encoding {encoding}, which cannot hold all text. "
                    "Make one with `createdb --encoding UTF8 --template template0`."
                )
            yield writer, reader

    @contextmanager
    def migrating(self, writer: Engine) -> Iterator[Connection]:
        with writer.begin() as connection:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            yield connection

    def cannot_open(self, cause: BaseException) -> CannotStart:
        return CannotStart(
            f"{self.name} cannot be used: {_first_line(cause)}. Fix that, or --database-url."
        )

    def rejection(self, error: DBAPIError | CannotStart) -> Rejection | None:
        if isinstance(error, CannotStart):
            return DatabaseAway(str(error))
        match error.orig:
            case psycopg.errors.DiskFull():
                detail = "The database's disk is full, so nothing was changed. Free some space."
                return Rejection(507, "disk_full", detail)
            case psycopg.errors.ProgramLimitExceeded():
                detail = "The names in this request are too long for the database. Shorten them."
                return Rejection(422, "invalid_request", detail)
            case psycopg.OperationalError() | psycopg.errors.ReadOnlySqlTransaction():
                return DatabaseAway(_first_line(error.orig))
        return DatabaseAway(_first_line(error.orig)) if error.connection_invalidated else None

    def _engine(self, name: str, **options: Any) -> Engine:
        try:
            engine = create_engine(
                self._url,
                max_overflow=0,
                hide_parameters=True,
                connect_args={"application_name": name, "client_encoding": "utf8"},
                **options,
            )
        except (ArgumentError, ValueError):
            raise CannotStart("The hosts or ports in --database-url are malformed.") from None
        dialect = engine.dialect
        dialect.ddl_compiler = _Tables
        dialect.type_compiler = dialect.type_compiler_instance = _Types(dialect)
        # Or every parameter of that type is cast, though psycopg picks a width that fits.
        dialect.colspecs = {k: v for k, v in dialect.colspecs.items() if k is not Integer}
        event.listen(engine, "connect", _configure)
        return engine

    def _lock(self, connection: psycopg.Connection[Any], _: object) -> None:
        # After a broken link, the server may not know yet that our earlier connection is dead.
        connection.execute(
            "SELECT pg_terminate_backend(pid, 2000) FROM pg_stat_activity"
            " WHERE application_name = %s AND pid <> pg_backend_pid()",
            [self._writer_name],
        )
        try:
            # A moment's patience, for the connection of a service that has just ended.
            connection.execute("SET LOCAL lock_timeout = '1s'")
            connection.execute("SELECT pg_advisory_lock(%s)", [_SERVICE_LOCK])
        except psycopg.errors.LockNotAvailable:
            connection.close()
            raise CannotStart(
                f"{self.name} is in use by another service. Stop that one, or give another "
                "--database-url."
            ) from None
        connection.commit()


def _configure(connection: psycopg.Connection[Any], _: object) -> None:
    connection.adapters.register_dumper(str, _Text)
    connection.execute(_SESSION)
    connection.commit()


def _first_line(error: BaseException | None) -> str:
    return " ".join(str(error).partition("\n")[0].split())


class _Text(StrDumperUnknown):
    """PostgreSQL's text cannot hold NUL. So an id with one is not found, like any other."""

    def dump(self, obj: str) -> bytes:
        return obj.replace("\0", "\ufffd").encode(errors="replace")


class _Types(PGTypeCompiler):
    def visit_INTEGER(self, type_: Any, **options: Any) -> str:  # noqa: N802
        return "BIGINT"


class _Tables(PGDDLCompiler):
    """Gives every text column the collation "C", so that no table or migration can forget it."""

    def get_column_specification(self, column: Column[Any], **options: Any) -> str:
        text: str = super().get_column_specification(column, **options)  # type: ignore[no-untyped-call]
        kind = column.type.impl_instance if isinstance(column.type, TypeDecorator) else column.type
        return f'{text} COLLATE "C"' if isinstance(kind, String) else text
