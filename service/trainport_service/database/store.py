"""The service's state behind one door: every read is a snapshot, every write a `Change`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy.exc import DBAPIError
from sqlmodel import Session, select

from trainport.settings import LOCAL
from trainport_service import events, queue
from trainport_service.cluster import workers
from trainport_service.cluster.leases import Clock, Leases
from trainport_service.data import uploads
from trainport_service.database import reserve
from trainport_service.database.backends import DatabaseAway
from trainport_service.database.change import Change
from trainport_service.database.opening import Database
from trainport_service.errors import CannotStart, is_disk_full
from trainport_service.groups import life
from trainport_service.jobs import results
from trainport_service.jobs.positions import Positions
from trainport_service.scheduling.dispatch import Outlook, dispatch
from trainport_service.signals import EVERYTHING, Topic
from trainport_service.storage import is_full
from trainport_service.storage.opening import open_storage
from trainport_service.tables import InstallationRow
from trainport_service.webhooks import deliveries

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Store:
    """Its methods block. Only `read` and those that begin with `is_` may run beside another."""

    outlook: Outlook

    def __init__(
        self,
        database: Database,
        data_dir: Path,
        lease_seconds: float,
        clock: Clock,
        wake: Callable[[set[Topic]], object],
        *,
        allows_code: bool = True,
        storage: str = LOCAL,
    ) -> None:
        self._database = database
        self._data_dir = data_dir
        self._reserve = database.backend.reserve
        self._allows_code = allows_code
        self._clock = clock
        self._wake = wake
        self.leases = Leases(lease_seconds, clock)
        self.outage: str | None = None
        """Why the database cannot be used. Only `check_database` clears it."""
        with Session(database.reader) as session:
            recorded = recorded_files(session)
            self._load(session)
        self.storage = open_storage(database.writer, data_dir, storage, recorded)

    def read(
        self,
        query: Callable[Concatenate[Session, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        with self._available(), Session(self._database.reader, autoflush=False) as session:
            return query(session, *args, **kwargs)

    def write(
        self,
        action: Callable[Concatenate[Change, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Commit an action together with its events and the starts that it makes possible."""
        try:
            return self._commit(action, *args, **kwargs)
        except DBAPIError as error:
            if not (self._reserve and reserve.is_allowed.get() and is_disk_full(error)):
                raise
        with self._reserve.lent():
            return self._commit(action, *args, **kwargs)

    def refill_reserve(self) -> None:
        if self._reserve:
            self._reserve.refill()

    def is_disk_full(self) -> bool:
        """That of the files, or that of an SQLite database, which may be another."""
        beside_database = [self._reserve.path.parent] if self._reserve else []
        return any(map(is_full, [self._data_dir / "files", *beside_database]))

    def _commit(
        self,
        action: Callable[Concatenate[Change, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        with (
            self._available(),
            Session(self._database.writer, expire_on_commit=False) as session,
            session.begin(),
        ):
            positions = self.outlook.positions
            change = Change(session, self._clock.now(), positions.total, self._allows_code)
            result = action(change, *args, **kwargs)
            life.advance(change)
            outlook = dispatch(change, positions) if change.replan else self.outlook
            life.note_starts(change)
            events.store(change)
            deliveries.record(change)
            obsolete = results.unshared(session, change.obsolete_files)
        positions.apply(change.moves)
        self.outlook = outlook
        self._wake(change.woken)
        change.log_lines.write(logger)
        self.storage.remove(obsolete)
        return result

    def is_pass_due(self) -> bool:
        retry_at = self.outlook.next_retry_at
        return bool(self.leases.lapsed()) or (
            retry_at is not None and retry_at <= self._clock.now()
        )

    def run_pass(self) -> None:
        """Do what the passing of time asks for: end lapsed leases and finished back-offs."""

        def both(change: Change) -> list[str]:
            queue.end_back_offs(change)
            return workers.expire(change, self.leases)

        self.leases.forget(self.write(both))

    def check_database(self) -> None:
        """Notice that the writer's connection is lost, or end an outage if it is back."""
        with self._translated(), Session(self._database.writer) as session:
            session.exec(select(InstallationRow.id)).one()
            if self.outage is None:
                return
            # A write that was cut off may have been made, and no worker could renew its lease.
            self._load(session)
        self.outage = None
        logger.info("the database is back")
        self._wake({EVERYTHING})

    def _load(self, session: Session) -> None:
        # A pass is due at once, since what queued jobs wait for is not stored.
        self.outlook = Outlook(Positions(session), next_retry_at=self._clock.now())
        for worker in workers.online(session):
            self.leases.renew(worker.id, self.leases.last_seen(worker.id) or worker.last_seen_at)

    @contextmanager
    def _available(self) -> Iterator[None]:
        # At once, so that requests do not pile up behind attempts to connect.
        if (cause := self.outage) is not None:
            raise DatabaseAway(cause)
        with self._translated():
            yield

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, CannotStart) as error:
            rejection = self._database.backend.rejection(error)
            if rejection is None:
                raise
            if isinstance(rejection, DatabaseAway) and rejection.cause != self.outage:
                self.outage = rejection.cause
                logger.error("answering 503 until the database is back: %s", rejection.cause)
            raise rejection from None


def recorded_files(session: Session) -> set[str]:
    return {*results.file_ids(session), *uploads.file_ids(session)}
