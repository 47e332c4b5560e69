"""An attempt's reports on their way to the service: numbered, batched and retried."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from trainport.protocol import MAX_REPORTS_PER_BATCH, EpochEnded, Progressed, Report, Warned
from trainport.resources import JobWarning
from trainport_worker.agent.client import ServiceClient
from trainport_worker.agent.replies import Refused, Revoked, ServiceFull

log = logging.getLogger(__name__)

MAX_PENDING = 100_000
_BATCH_BYTES = 2**19  # With one more report, still under the 1 MiB that nginx allows by default.
_GATHER_SECONDS = 0.05
"""A report waits this long for others, since a call costs far more than one more report in it."""


class Outbox:
    def __init__(self, client: ServiceClient, assignment_id: str) -> None:
        self._client = client
        self._url = f"/v1/workers/assignments/{assignment_id}/reports"
        self._pending: deque[bytes] = deque()
        self._delivered = 0
        self._batch_limit = MAX_REPORTS_PER_BATCH
        self._filled = asyncio.Event()
        self._hurry = asyncio.Event()
        self._hurried_at = -math.inf
        self._moved = asyncio.Condition()

    @property
    def is_full(self) -> bool:
        return len(self._pending) >= MAX_PENDING

    def put(self, report: Report) -> None:
        # In a backlog, progress would be old news on arrival.
        if isinstance(report, Progressed) and len(self._pending) > MAX_REPORTS_PER_BATCH:
            return
        self._pending.append(report.model_dump_json().encode())
        self._filled.set()
        # Readers wait for epochs. Only very short ones are gathered.
        if isinstance(report, EpochEnded) and time.monotonic() - self._hurried_at > _GATHER_SECONDS:
            self._hurried_at = time.monotonic()
            self._hurry.set()

    def warn(self, code: str, message: str) -> None:
        self.put(Warned(warning=JobWarning(code=code, message=message)))

    async def room(self) -> None:
        """Holds up the caller, and so training, rather than lose an epoch or grow without end."""
        if self.is_full:
            await self._until(lambda: not self.is_full)

    async def flush(self) -> None:
        """Returns once the service has all that was put so far."""
        target = self._delivered + len(self._pending)
        if self._pending:
            self._hurry.set()
        await self._until(lambda: self._delivered >= target)

    async def deliver(self) -> None:
        """Runs until it is cancelled, or the assignment is revoked."""
        while True:
            while not self._pending:
                self._filled.clear()
                await self._filled.wait()
            if len(self._pending) < MAX_REPORTS_PER_BATCH:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_GATHER_SECONDS):
                        await self._hurry.wait()
            batch = self._next_batch()
            if len(batch) < len(self._pending):
                self._hurry.set()
            else:
                self._hurry.clear()
            body = b'{"first":%d,"reports":[%b]}' % (self._delivered, b",".join(batch))
            try:
                await self._client.post(self._url, body)
            except ServiceFull:
                await asyncio.sleep(1)
                continue
            except Revoked:
                raise
            except Refused as error:
                await self._work_around(error, len(batch))
                continue
            for _ in batch:
                self._pending.popleft()
            self._delivered += len(batch)
            async with self._moved:
                self._moved.notify_all()
            if not self._pending:
                self._hurry.clear()

    async def _work_around(self, error: Refused, batch_size: int) -> None:
        """Narrow a refused batch down to one report, and send a warning in that one's place."""
        if batch_size > 1:
            self._batch_limit = batch_size // 2
            return
        log.error("The service refused the report %.300s: %s", self._pending[0], error)
        warning = JobWarning(code="report_refused", message=f"A report was lost: {error}")
        self._pending[0] = Warned(warning=warning).model_dump_json().encode()
        await asyncio.sleep(1)

    def _next_batch(self) -> list[bytes]:
        batch, size = [], 0
        for report in islice(self._pending, self._batch_limit):
            batch.append(report)
            size += len(report)
            if size >= _BATCH_BYTES:
                break
        return batch

    async def _until(self, condition: Callable[[], bool]) -> None:
        async with self._moved:
            await self._moved.wait_for(condition)
