"""The store as the event loop sees it: one thread writes, a few read, and waiters are woken."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Concatenate
from weakref import WeakValueDictionary

from sqlmodel import Session

from trainport.settings import ServiceSettings
from trainport_service.cluster import reports, workers
from trainport_service.cluster.leases import Clock
from trainport_service.data import uploads
from trainport_service.data.limiter import Limiter
from trainport_service.database.backends import DatabaseAway
from trainport_service.database.batches import Batcher
from trainport_service.database.change import Change
from trainport_service.database.opening import READERS, Database
from trainport_service.database.store import Arguments, Result, Store
from trainport_service.errors import Rejection, is_disk_full
from trainport_service.serving.state import Serving
from trainport_service.signals import Signals, Topic
from trainport_service.storage import Unexamined
from trainport_service.storage.transfers import Transfers
from trainport_service.webhooks.guard import Guard
from trainport_service.worker_calls.pending import WorkerCalls

logger = logging.getLogger(__name__)

MAX_TICK_SECONDS = 0.25
MAX_RESTART_SECONDS = 30
DATABASE_CHECK_SECONDS = 0.5


class Runtime:
    _loop: asyncio.AbstractEventLoop

    def __init__(self, database: Database, settings: ServiceSettings) -> None:
        self.settings = settings
        self.webhook_guard = Guard(settings.allow_webhooks_to)
        self.signals = Signals()
        self.store = Store(
            database,
            settings.data_dir,
            settings.lease_seconds,
            Clock(),
            self._wake,
            allows_code=settings.allow_code,
            storage=settings.storage,
        )
        self.transfers = Transfers(self.store.storage)
        self.data_root = settings.data_root
        # Two limiters, so that a prediction never waits behind hours of reading.
        self.upload_limiter = Limiter("uploads of datasets")
        self.call_limiter = Limiter("predictions and exports")
        self.calls = WorkerCalls(self.signals)
        self.serving = Serving(self.signals)
        self.readings: dict[str, asyncio.Task[None]] = {}
        self.exports: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._writer = ThreadPoolExecutor(1, "write")
        self._readers = ThreadPoolExecutor(READERS, "read")
        self._batcher = Batcher(self.store, self._writer)
        self._is_remote = database.backend.is_remote
        self._chores: list[Callable[[Runtime], Awaitable[None]]] = [Runtime._tend_disk]
        self.keep_running(Runtime._drop_abandoned_transfers)
        if self.store.storage.bucket:
            self.keep_running(Runtime._tend_bucket)
        if self._is_remote:
            self.keep_running(Runtime._watch_database)

    def keep_running(self, chore: Callable[["Runtime"], Awaitable[None]]) -> None:
        """Run `chore` from the app's start to its end. If it fails, log that and start it again."""
        self._chores.append(chore)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        with self._writer, self._readers:
            await self.write(uploads.fail_unfinished)
            await self.write(workers.turn_away_outdated)
            supervisor = asyncio.create_task(self._keep_time(healthy=await self._try_pass(True)))
            await self._loop.run_in_executor(self._writer, self.store.refill_reserve)
            chores = [asyncio.create_task(self._persist(chore)) for chore in self._chores]
            try:
                yield
            finally:
                tasks = [supervisor, *chores, *self.readings.values()]
                tasks += [replica.task for replica in self.serving.replicas.values()]
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
                self.store.storage.close()

    async def read(
        self,
        query: Callable[Concatenate[Session, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        call = partial(self.store.read, query, *args, **kwargs)
        while True:
            try:
                return await self._loop.run_in_executor(self._readers, copy_context().run, call)
            except Unexamined as wanted:  # The readers are too few to wait for a bucket.
                await self.store.storage.call(wanted.look)

    async def glance(
        self,
        query: Callable[Concatenate[Session, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """A read of a few rows by key. From a local file, that costs less than a thread's turn."""
        if self._is_remote:
            return await self.read(query, *args, **kwargs)
        return self.store.read(query, *args, **kwargs)

    async def write_in_batch(
        self,
        action: Callable[Concatenate[Change, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """For the writes that come in floods. See `Batcher` for what the action must keep to."""
        outcome = self._batcher.submit(lambda change: action(change, *args, **kwargs))
        return await asyncio.wrap_future(outcome)

    async def write(
        self,
        action: Callable[Concatenate[Change, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        call = partial(self.store.write, action, *args, **kwargs)
        return await self._loop.run_in_executor(self._writer, copy_context().run, call)

    async def record(
        self,
        file_ids: list[str],
        action: Callable[Concatenate[Change, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """A write that takes charge of new files. If it is refused, they are removed."""
        if (cause := self.store.outage) is not None:
            self.store.storage.remove(file_ids)
            raise DatabaseAway(cause)
        try:
            await self.store.storage.keep(file_ids)
        except BaseException:
            self.store.storage.remove(file_ids)
            raise
        try:
            # Shielded, since a write that is cancelled before it begins would leave them behind.
            return await asyncio.shield(self.write(action, *args, **kwargs))
        except Exception as error:
            # After any other error the row may yet have been written, so the next sweep decides.
            is_refused = isinstance(error, Rejection) and not isinstance(error, DatabaseAway)
            if is_refused or is_disk_full(error):
                self.store.storage.remove(file_ids)
            raise

    async def long_poll(
        self,
        topic: Topic,
        seconds: float,
        read: Callable[[], Awaitable[Result]],
        *,
        until: Callable[[Result], object],
    ) -> Result:
        """What `read` gives once `until` holds for it, or else when the time is up."""
        if not seconds:
            return await read()
        deadline, may_wait = self.deadline(seconds), True
        with self.signals.watch(topic) as watch:
            while not until(found := await read()) and may_wait:
                may_wait = await watch.wait(deadline)
            return found

    def deadline(self, seconds: float) -> float:
        return self._loop.time() + seconds

    def _wake(self, topics: set[Topic]) -> None:
        # From the writer's thread, so that a request that is cancelled still wakes the others.
        if topics:
            self._loop.call_soon_threadsafe(self.signals.wake, topics)

    async def _persist(self, chore: Callable[["Runtime"], Awaitable[None]]) -> None:
        pause = 1
        while True:
            began = self._loop.time()
            try:
                return await chore(self)
            except DatabaseAway:  # The store has logged it.
                pause = 1
            except Exception:
                is_fresh = self._loop.time() - began > MAX_RESTART_SECONDS
                pause = 1 if is_fresh else min(2 * pause, MAX_RESTART_SECONDS)
                name = getattr(chore, "__qualname__", chore)
                logger.exception("%s failed; starting it again in %d s", name, pause)
            await asyncio.sleep(pause)

    async def _watch_database(self) -> None:
        while True:
            await asyncio.sleep(DATABASE_CHECK_SECONDS)
            with suppress(DatabaseAway):
                await self._loop.run_in_executor(self._writer, self.store.check_database)

    async def _tend_disk(self) -> None:
        while True:
            await asyncio.sleep(1)
            await asyncio.to_thread(self.store.storage.remove_held)
            await self._loop.run_in_executor(self._writer, self.store.refill_reserve)

    async def _tend_bucket(self) -> None:
        while True:
            await self.store.storage.call(self.store.storage.remove_from_bucket)
            await asyncio.sleep(1)

    async def _drop_abandoned_transfers(self) -> None:
        while True:
            await asyncio.sleep(1)
            ended = {work for work in self.transfers.works if not await self._stands(work)}
            await self.transfers.drop_abandoned(ended)

    async def _stands(self, work: str) -> bool:
        with suppress(Rejection):
            return bool(self.calls.standing(work))
        return await self.read(reports.stands, work)

    async def _keep_time(self, healthy: bool) -> None:
        tick = min(MAX_TICK_SECONDS, self.store.leases.seconds / 10)
        while True:
            await asyncio.sleep(tick)
            if self.store.is_pass_due():
                healthy = await self._try_pass(healthy)

    async def _try_pass(self, was_healthy: bool) -> bool:
        """A pass that fails stays due. Only the first failure in a row is logged."""
        try:
            await self._loop.run_in_executor(self._writer, self.store.run_pass)
        except DatabaseAway:  # The store has logged it.
            return was_healthy
        except Exception as error:
            if was_healthy and is_disk_full(error):
                logger.error("the disk is full: lost jobs wait until there is room")
            elif was_healthy:
                logger.exception("could not expire leases; trying again")
            return False
        return True
