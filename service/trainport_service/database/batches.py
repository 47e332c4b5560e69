"""Lets the writes that arrive while the writer is busy share one plan and one sync of the disk."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any

from trainport_service.database.change import Change
from trainport_service.database.store import Result, Store

MAX_WRITES_PER_BATCH = 64


@dataclass(frozen=True)
class _Write:
    action: Callable[[Change], Any]
    context: Context
    outcome: Future[Any]


class Batcher:
    """An action must touch nothing but its `Change`: if another one fails, it is run again."""

    def __init__(self, store: Store, writer: Executor) -> None:
        self._store = store
        self._writer = writer
        self._waiting: deque[_Write] = deque()

    def submit(self, action: Callable[[Change], Result]) -> Future[Result]:
        write = _Write(action, copy_context(), Future())
        self._waiting.append(write)
        self._writer.submit(self._drain)
        return write.outcome

    def _drain(self) -> None:
        count = min(len(self._waiting), MAX_WRITES_PER_BATCH)
        taken = [self._waiting.popleft() for _ in range(count)]
        if writes := [write for write in taken if write.outcome.set_running_or_notify_cancel()]:
            self._commit(writes)

    def _commit(self, writes: list[_Write]) -> None:
        is_applied = False

        def apply(change: Change) -> list[Any]:
            nonlocal is_applied
            results = [write.context.run(write.action, change) for write in writes]
            change.session.flush()
            is_applied = True
            return results

        try:
            # What the plan then starts is logged under the last request.
            results = writes[-1].context.copy().run(self._store.write, apply)
        except Exception as error:
            # Past that point the commit may have been made, so nothing may be repeated.
            if is_applied or len(writes) == 1:
                for write in writes:
                    write.outcome.set_exception(error)
            else:
                for write in writes:
                    self._commit([write])
        else:
            for write, result in zip(writes, results, strict=True):
                write.outcome.set_result(result)
