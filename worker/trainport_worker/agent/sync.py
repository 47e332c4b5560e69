"""The worker's main loop: say what is running, then start and stop what the service answers."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path

from trainport.protocol import Assignment, SyncReply, SyncRequest, WorkerOffer
from trainport.resources import WorkerProblem
from trainport_worker.agent.attempt import Attempt
from trainport_worker.agent.calls import run_call
from trainport_worker.agent.context import WorkerContext
from trainport_worker.agent.link import Link
from trainport_worker.agent.replies import Refused, Unavailable, pauses

log = logging.getLogger(__name__)

_POLL_SECONDS = 10
_SENDING_SECONDS = 0.01
_LEAVE_WITHOUT_SERVICE_SECONDS = 10


class Agent:
    def __init__(
        self,
        offer: WorkerOffer,
        context: WorkerContext,
        exit_when_idle: float | None,
        heartbeat: Path,
    ) -> None:
        """`heartbeat` is touched whenever the service answers, for health checks to look at."""
        self.leaving = False
        self._heartbeat = heartbeat
        self._offer = offer
        self._context = context
        self._idle_limit = math.inf if exit_when_idle is None else exit_when_idle
        self._idle_since = time.monotonic()
        self._attempts: dict[str, Attempt] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        """Of attempts and of worker calls."""
        self._look_for: list[str] = []
        self._news = asyncio.Event()
        self._announced: list[WorkerProblem] = []
        """The problems as the service has acknowledged them."""
        self._answered = asyncio.Event()
        context.health.on_change = self._news.set
        self._online = False
        self._complaint = ""
        self._link = Link(offer, context, is_training=lambda: bool(self._attempts))

    def leave(self) -> None:
        """Checkpoint every job, hand it back, and then let `run` return."""
        self.leaving = True
        for attempt in self._attempts.values():
            attempt.stop()
        self._news.set()

    async def run(self) -> None:
        serving = asyncio.create_task(self._serve())
        try:
            await self._poll()
        finally:
            serving.cancel()
            for key in list(self._tasks):
                self._kill(key)
            await asyncio.wait([serving, *self._tasks.values()])

    async def _serve(self) -> None:
        await self._answered.wait()  # The service must know this worker first.
        await self._link.keep_open()

    async def _poll(self) -> None:
        waits, patience_from = pauses(), time.monotonic()
        while True:
            last_call = self.leaving and not self._attempts
            try:
                reply = await self._sync(wait=self._online and not last_call)
            except (Unavailable, Refused) as error:
                self._complain(error)
                if not self.leaving:
                    patience_from = time.monotonic()
                elif last_call or time.monotonic() - patience_from > _LEAVE_WITHOUT_SERVICE_SECONDS:
                    return
                await asyncio.sleep(next(waits))
            else:
                if last_call:
                    return
                waits, patience_from = pauses(), time.monotonic()
                if reply:
                    self._obey(reply)
            if not self.leaving and self._idle_seconds_left() <= 0:
                log.info("Idle for %g s, so leaving", self._idle_limit)
                self.leave()

    async def _sync(self, *, wait: bool) -> SyncReply | None:
        """None if the request went out of date while the service held it."""
        self._news.clear()
        sees = await asyncio.to_thread(self._look) if self._look_for else {}
        stopping = [key for key, attempt in self._attempts.items() if attempt.stopping]
        dying = [key for key, task in self._tasks.items() if task.cancelling()]
        offer = self._present_offer()
        wait &= offer.problems == self._announced
        request = SyncRequest(
            worker=offer,
            running=list(self._attempts),
            calls=[key for key in self._tasks if key not in self._attempts],
            stopping=sorted({*stopping, *dying}),
            sees=sees,
            nodes={key: each.peers.all for key, each in self._attempts.items() if each.peers},
            usage=[reading.usage for reading in self._context.health.meter.latest],
            leaving=self.leaving,
            wait_seconds=max(0, min(_POLL_SECONDS, self._idle_seconds_left())) if wait else 0,
        )
        call = asyncio.create_task(self._context.client.sync(request))
        news = asyncio.create_task(self._news.wait())
        try:
            # So that news does not cut off a request that is only half sent.
            await asyncio.wait([call], timeout=_SENDING_SECONDS)
            await asyncio.wait([call, news], return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                return None
            reply = call.result()
            self._announced = offer.problems
            self._answered.set()
            return reply
        finally:
            call.cancel()
            news.cancel()

    def _present_offer(self) -> WorkerOffer:
        """A GPU that could not be read at first may have been by now."""
        devices = self._context.machine.devices
        return self._offer.model_copy(
            update={
                "devices": [device.offer for device in devices],
                "has_bf16": all(device.has_bf16 for device in devices),
                "problems": self._context.health.problems,
            }
        )

    async def _announce_problems(self) -> None:
        while self._announced != self._context.health.problems:
            self._answered.clear()
            await self._answered.wait()

    def _look(self) -> dict[str, bool]:
        return {path: self._context.find(path) is not None for path in self._look_for}

    def _obey(self, reply: SyncReply) -> None:
        with suppress(OSError):  # A full disk is no reason to stop listening.
            self._heartbeat.touch()
        if not self._online:
            self._online, self._complaint = True, ""
            offer = self._offer
            log.info(
                "%s is online with %d %s devices", offer.name, len(offer.devices), offer.accelerator
            )
        self._look_for = reply.look_for
        for key in reply.kill:
            self._kill(key)
        for assignment_id in reply.stop:
            if attempt := self._attempts.get(assignment_id):
                attempt.stop()
        for assignment_id, nodes in reply.nodes.items():
            if attempt := self._attempts.get(assignment_id):
                attempt.hear(nodes)
        for assignment in reply.run:
            if not self.leaving and assignment.id not in self._attempts:
                self._start(assignment)
        for call in reply.calls:
            if not self.leaving and call.id not in self._tasks:
                self._track(call.id, run_call(call, self._context, self._offer.allows_code))

    def _start(self, assignment: Assignment) -> None:
        attempt = self._attempts[assignment.id] = Attempt(
            assignment,
            self._context,
            allows_code=self._offer.allows_code,
            on_change=self._share_cores,
            on_news=self._news.set,
            announce_problems=self._announce_problems,
            may_release=self._may_release,
        )
        self._track(assignment.id, attempt.run())
        self._share_cores()

    def _may_release(self) -> bool:
        """Within bounds, or results would fill this disk while the service has no room for them."""
        storing = sum(attempt.has_released for attempt in self._attempts.values())
        return storing < len(self._offer.devices)

    def _track(self, key: str, work: Coroutine[None, None, None]) -> None:
        task = self._tasks[key] = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._forget(key))

    def _kill(self, key: str) -> None:
        task = self._tasks.get(key)
        # A second cancellation would cut short the wait for the processes' death.
        if task and not task.cancelling():
            task.cancel()

    def _forget(self, key: str) -> None:
        del self._tasks[key]
        self._attempts.pop(key, None)
        self._idle_since = time.monotonic()
        if not self._attempts and (self.leaving or self._idle_limit < _POLL_SECONDS):
            self._news.set()

    def _share_cores(self) -> None:
        """The cores go to the attempts that are training, in proportion to their devices."""
        training = [attempt for attempt in self._attempts.values() if attempt.needs_cores]
        devices = sum(len(attempt.assignment.devices) for attempt in training)
        for attempt in training:
            attempt.use_cores(
                self._context.machine.cores * len(attempt.assignment.devices) // devices
            )

    def _idle_seconds_left(self) -> float:
        if self._tasks:
            return math.inf
        idle_since = max(self._idle_since, self._link.last_used_at)
        return idle_since + self._idle_limit - time.monotonic()

    def _complain(self, error: Exception) -> None:
        self._online = False
        if str(error) != self._complaint:
            self._complaint = str(error)
            log.warning(
                "Cannot sync with %s, and will keep trying: %s", self._context.client.url, error
            )
