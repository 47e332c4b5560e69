"""How long each worker has left to call again. In memory, so that a call costs no write."""

import threading
import time
from datetime import UTC, datetime

from trainport.protocol import DeviceUsage


class Clock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    def monotonic(self) -> float:
        return time.monotonic()


class Leases:
    def __init__(self, seconds: float, clock: Clock) -> None:
        self.seconds = seconds
        self.usage: dict[str, list[DeviceUsage]] = {}
        """What each worker last said of its GPUs."""
        self._clock = clock
        self._lock = threading.Lock()
        self._deadlines: dict[str, float] = {}
        self._last_seen: dict[str, datetime] = {}
        self._last_check = clock.monotonic()

    def renew(self, worker_id: str, seen_at: datetime | None = None) -> None:
        with self._lock:
            self._deadlines[worker_id] = self._clock.monotonic() + self.seconds
            self._last_seen[worker_id] = seen_at or self._clock.now()

    def last_seen(self, worker_id: str) -> datetime | None:
        return self._last_seen.get(worker_id)

    def lapsed(self) -> list[str]:
        """The workers whose time is up. Call it several times in each third of a lease."""
        with self._lock:
            now = self._clock.monotonic()
            if now - self._last_check > self.seconds / 3:
                # The service itself was frozen, so the workers' silence proves nothing.
                self._deadlines = dict.fromkeys(self._deadlines, now + self.seconds)
            self._last_check = now
            return [worker_id for worker_id, end in self._deadlines.items() if end <= now]

    def forget(self, worker_ids: list[str]) -> None:
        with self._lock:
            for worker_id in worker_ids:
                del self._deadlines[worker_id]
                self._last_seen.pop(worker_id, None)
                self.usage.pop(worker_id, None)
