"""The service's state behind one door: every read is a snapshot, every write a `Change`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from sqlmodel import Session, func, select

from service import events, queue, results, uploads, workers
from service.change import Change
from service.database import Database
from service.dispatch import Outlook, dispatch
from service.errors import CannotStart
from service.leases import Clock, Leases
from service.signals import Topic
from service.storage import Storage
from service.tables import InstallationRow, JobRow

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Store:
    """Its methods block. Only `read` and `is_pass_due` may run beside another."""

    def __init__(
        self,
        database: Database,
        data_dir: Path,
        lease_seconds: float,
        clock: Clock,
        wake: Callable[[set[Topic]], object],
    ) -> None:
        self._database = database
        self._clock = clock
        self._wake = wake
        self.leases = Leases(lease_seconds, clock)
        # A pass is due at once, since what queued jobs wait for is not stored.
        self.outlook = Outlook(next_retry_at=clock.now())
        with Session(database.reader) as session:
            # A folder for each database, lest the sweep take the files of another one.
            folder = data_dir / "files" / session.exec(select(InstallationRow.id)).one()
            try:
                self.storage = Storage(folder)
                self.storage.sweep({*results.file_ids(session), *uploads.file_ids(session)})
            except OSError as error:
                raise CannotStart(f"{error}. Mend that, or give another --data-dir.") from None
            queued = select(func.count()).where(JobRow.status == "queued")
            self._queued_jobs = session.exec(queued).one()
            for worker in workers.online(session):
                self.leases.renew(worker.id, worker.last_seen_at)

    def read(
        self,
        query: Callable[Concatenate[Session, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        with Session(self._database.reader, autoflush=False) as session:
            return query(session, *args, **kwargs)

    def write(
        self,
        action: Callable[Concatenate[Change, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Commit an action together with its events and the starts that it makes possible."""
        with Session(self._database.writer, expire_on_commit=False) as session, session.begin():
            change = Change(session, self._clock.now(), self._queued_jobs)
            result = action(change, *args, **kwargs)
            outlook = dispatch(change) if change.replan else self.outlook
            events.store(change)
            obsolete = results.unshared(session, change.obsolete_files)
        self.outlook, self._queued_jobs = outlook, change.queued_jobs
        self._wake(change.woken)
        for line in change.log_lines:
            logger.info("%s", line)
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
