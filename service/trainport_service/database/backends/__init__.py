"""What differs between the kinds of database. The rest of the service writes portable SQL."""

from contextlib import AbstractContextManager
from typing import Protocol

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from trainport_service.database.reserve import Reserve
from trainport_service.errors import CannotStart, Rejection


class DatabaseAway(Rejection):
    """The database cannot be used just now. A write that met this may or may not have been made."""

    def __init__(self, cause: str) -> None:
        detail = "The service cannot use its database just now. Try again; its log has the cause."
        super().__init__(503, "database_unavailable", detail)
        self.cause = cause


class Backend(Protocol):
    name: str
    """For messages. It holds no password."""
    is_remote: bool
    """Whether it can go away and come back while the service runs."""
    reserve: Reserve | None
    """None if the database looks after its own disk."""

    def engines(
        self, readers: int, *, alone: bool
    ) -> AbstractContextManager[tuple[Engine, Engine]]:
        """The writer and the reader. With `alone`, no other program can open it so meanwhile."""

    def migrating(self, writer: Engine) -> AbstractContextManager[Connection]:
        """A transaction beside which no other program changes the schema."""

    def cannot_open(self, cause: BaseException) -> CannotStart: ...

    def rejection(self, error: DBAPIError | CannotStart) -> Rejection | None:
        """What to tell a caller, unless the error is a fault of the service."""
