"""Makes the calls that are due, several at once. No target or owner can take all the places."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from trainport_service.errors import Rejection, is_disk_full
from trainport_service.runtime import Runtime
from trainport_service.signals import WEBHOOKS
from trainport_service.tables import DeliveryRow, WebhookSecretRow
from trainport_service.webhooks import deliveries, signing
from trainport_service.webhooks.call import Caller, GuardedNetwork, Miss

logger = logging.getLogger(__name__)

MAX_CALLS = 64
MAX_CALLS_PER_OWNER = 16
MAX_CALLS_PER_TARGET = 4
_MAX_SLEEP_SECONDS = 60  # The wall clock may be set meanwhile.


async def deliver_webhooks(runtime: Runtime) -> None:
    threads = ThreadPoolExecutor(MAX_CALLS, "lookup")
    try:
        await _Sender(runtime, Caller(GuardedNetwork(runtime.webhook_guard, threads))).run()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


class _Sender:
    def __init__(self, runtime: Runtime, caller: Caller) -> None:
        self._runtime = runtime
        self._caller = caller
        self._under_way: dict[str, DeliveryRow] = {}

    async def run(self) -> None:
        signals = self._runtime.signals
        async with asyncio.TaskGroup() as calls:
            with signals.watch(WEBHOOKS) as watch:
                while not signals.closed:
                    try:
                        pause = await self._start_due(calls)
                    except Rejection:  # The database is away.
                        pause = 1
                    await watch.wait(self._runtime.deadline(pause))

    async def _start_due(self, calls: asyncio.TaskGroup) -> float:
        """Returns the seconds until there is more to start, unless a call or a job ends first."""
        room = MAX_CALLS - len(self._under_way)
        upcoming = await self._runtime.read(
            deliveries.upcoming,
            not_ids=list(self._under_way),
            not_targets=self._busy_targets(),
            not_owners=self._busy_owners(),
            limit=room,
        )
        for row, secret in upcoming:
            wait = ((row.next_try_at or row.created_at) - datetime.now(UTC)).total_seconds()
            if wait > 0:
                return min(wait, _MAX_SLEEP_SECONDS)
            if row.target in self._busy_targets() or row.owner in self._busy_owners():
                return 0
            self._under_way[row.id] = row
            calls.create_task(self._deliver(row, secret))
        return _MAX_SLEEP_SECONDS

    async def _deliver(self, row: DeliveryRow, secret: WebhookSecretRow) -> None:
        try:
            headers = signing.headers(row, secret, datetime.now(UTC))
            miss = await self._caller.post(row.url, headers, row.body)
        except Exception:
            logger.exception("could not call the webhook of %s", row.job_id)
            miss = Miss("This is a fault in the service. Its log has the cause.")
        # It stays under way until the outcome is stored, or the target would be called on and on.
        while not await self._conclude(row.id, miss):  # noqa: ASYNC110
            await asyncio.sleep(1)
        del self._under_way[row.id]
        self._runtime.signals.wake({WEBHOOKS})

    async def _conclude(self, delivery_id: str, miss: Miss | None) -> bool:
        try:
            await self._runtime.write(deliveries.conclude, delivery_id, miss)
        except Exception as error:
            if isinstance(error, Rejection) or is_disk_full(error):
                return False
            raise
        return True

    def _busy_targets(self) -> list[str]:
        return _at_least(MAX_CALLS_PER_TARGET, (row.target for row in self._under_way.values()))

    def _busy_owners(self) -> list[str]:
        return _at_least(MAX_CALLS_PER_OWNER, (row.owner for row in self._under_way.values()))


def _at_least(times: int, names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count >= times]
