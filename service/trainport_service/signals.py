"""Lets a request sleep until something it cares for has changed, holding no thread meanwhile."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

Topic = tuple[Literal["status", "events", "logs", "worker", "all"], str]
"""What changed, and the id of the job, dataset or worker."""

CALLS: Topic = ("all", "calls")
ESTIMATES: Topic = ("all", "estimates")
SERVING: Topic = ("all", "serving")
WORKERS: Topic = ("all", "workers")
WEBHOOKS: Topic = ("all", "webhooks")
EVERYTHING: Topic = ("all", "")
"""Wakes every waiter."""


class Watch:
    """Remembers wake-ups from its creation on. So watch first, then read, then wait."""

    def __init__(self, signals: "Signals") -> None:
        self._signals = signals
        self.woken = asyncio.Event()

    async def wait(self, deadline: float | None = None) -> bool:
        """True on a change; False at the deadline, in the loop's time, or at shutdown."""
        if self._signals.closed or (
            deadline is not None and deadline <= asyncio.get_running_loop().time()
        ):
            return False
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self.woken.wait()
                self.woken.clear()
                return not self._signals.closed
        return False


class Signals:
    """Used on the event loop only."""

    def __init__(self) -> None:
        self.closed = False
        self.listeners: list[Callable[[Collection[Topic]], None]] = []
        """They hear of every topic."""
        self._watches: defaultdict[Topic, set[Watch]] = defaultdict(set)
        self._latest_calls: dict[Topic, tuple[object, asyncio.Task[Any]]] = {}

    @contextmanager
    def watch(self, *topics: Topic) -> Iterator[Watch]:
        watch = Watch(self)
        for topic in topics:
            self._watches[topic].add(watch)
        try:
            yield watch
        finally:
            for topic in topics:
                self._watches[topic].remove(watch)
                if not self._watches[topic]:
                    del self._watches[topic]
                    self._latest_calls.pop(topic, None)

    async def shared(
        self,
        topic: Topic,
        call: Callable[[*Arguments], Coroutine[Any, Any, Result]],
        *args: *Arguments,
    ) -> Result:
        """For the topic's watchers: the same call, with no wake-up in between, is made once."""
        latest = self._latest_calls.get(topic)
        if latest is None or latest[0] != (call, args) or _has_failed(latest[1]):
            latest = self._latest_calls[topic] = (call, args), asyncio.create_task(call(*args))
        result: Result = latest[1].result() if latest[1].done() else await asyncio.shield(latest[1])
        return result

    def wake(self, topics: Collection[Topic]) -> None:
        for listener in self.listeners:
            listener(topics)
        for topic in self._watches if EVERYTHING in topics else topics:
            self._latest_calls.pop(topic, None)
            for watch in self._watches.get(topic, ()):
                watch.woken.set()

    def close(self) -> None:
        """Send every waiter home, now and from now on."""
        self.closed = True
        self.wake({EVERYTHING})


def _has_failed(task: asyncio.Task[Any]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)


async def run_unless(
    work: Coroutine[Any, Any, Result], interruption: Coroutine[Any, Any, object]
) -> asyncio.Task[Result]:
    """The ended task of `work`. It is cancelled if `interruption` returns first."""
    task, rival = asyncio.create_task(work), asyncio.create_task(interruption)
    try:
        await asyncio.wait([task, rival], return_when=asyncio.FIRST_COMPLETED)
    finally:
        rival.cancel()
        task.cancel()
        await asyncio.wait([task])
    return task
