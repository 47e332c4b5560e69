"""The service's end of `trainport.link`. Used on the event loop only."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from trainport import link
from trainport.link import End, Ended, Heard, Order, Reply, failed
from trainport.protocol import StoredFile
from trainport_service.errors import Rejection, quoted
from trainport_service.worker_calls.pending import Boot

LOST = "worker_lost"


@dataclass
class Exchange:
    id: int
    url: str
    replies: asyncio.Queue[Reply] = field(default_factory=asyncio.Queue)
    files: dict[str, str | Path] = field(default_factory=dict)
    """What the worker may fetch: the id of a stored file, or a path."""
    has_ended: bool = False

    def offer(self, source: str | Path, sha256: str, size_bytes: int) -> StoredFile:
        self.files[sha256] = source
        return StoredFile(url=f"{self.url}/{sha256}", sha256=sha256, size_bytes=size_bytes)

    def hear(self, reply: Reply) -> None:
        self.has_ended |= isinstance(reply, Ended)
        self.replies.put_nowait(reply)


class Link:
    def __init__(
        self, link_id: str, boot: Boot, key_id: str | None, on_change: Callable[["Link"], None]
    ) -> None:
        self.id = link_id
        self.boot = boot
        self.worker = boot[0]
        self.key_id = key_id
        self.is_open = False
        """Whether both directions work."""
        self.closed = asyncio.Event()
        self._on_change = on_change
        self._exchanges: dict[int, Exchange] = {}
        self._ids = itertools.count(1)
        self._unsent: list[bytes] = []
        self._has_news = asyncio.Event()
        self._heard_at = time.monotonic()

    def send(self, order: Order) -> None:
        self._unsent.append(order.line())
        self._has_news.set()

    @contextmanager
    def exchange(self, order: Callable[[Exchange], Order]) -> Iterator[Exchange]:
        """To leave it early tells the worker to stop. A lost link ends it with the code `LOST`."""
        number = next(self._ids)
        exchange = Exchange(number, f"/v1/workers/links/{self.id}/files/{number}")
        self.send(order(exchange))
        self._exchanges[number] = exchange
        if self.closed.is_set():
            self._lose(exchange)
        try:
            yield exchange
        finally:
            del self._exchanges[number]
            if not exchange.has_ended:
                self.send(End(id=number))

    def file(self, number: int, sha256: str) -> str | Path:
        if number in self._exchanges and (source := self._exchanges[number].files.get(sha256)):
            return source
        raise Rejection(404, "not_found", "No order names this file any more.")

    async def orders(self) -> AsyncIterator[bytes]:
        loop = asyncio.get_running_loop()
        try:
            while time.monotonic() - self._heard_at < link.SILENCE_SECONDS:
                self._has_news.clear()
                if self.closed.is_set():
                    return
                lines, self._unsent = self._unsent, []
                yield b"".join(lines) or link.PING
                ping = loop.call_later(link.PING_SECONDS, self._has_news.set)
                await self._has_news.wait()
                ping.cancel()
        finally:
            self.close()

    async def listen(self, body: AsyncIterable[bytes]) -> None:
        """Another body may follow one that ends well."""
        lines = link.Lines()
        try:
            async for chunk in body:
                self._heard_at = time.monotonic()
                if not self.is_open and not self.closed.is_set():
                    self.is_open = True
                    self.send(Heard())
                    self._on_change(self)
                for reply in map(link.REPLY.validate_json, lines.after(chunk)):
                    if exchange := self._exchanges.get(reply.id):
                        exchange.hear(reply)
                if len(lines.rest) > link.MAX_REPLY_BYTES:
                    detail = f"A reply may have at most {link.MAX_REPLY_BYTES // 2**20} MiB."
                    raise Rejection(413, "too_large", detail)
        except ValidationError:
            self.close()
            raise Rejection(400, "invalid_json", "A line is not a reply.") from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if not self.closed.is_set():
            self.is_open = False
            self.closed.set()
            self._has_news.set()
            for exchange in self._exchanges.values():
                self._lose(exchange)
            self._on_change(self)

    def _lose(self, exchange: Exchange) -> None:
        exchange.hear(failed(exchange.id, LOST, f"The worker {self.worker} stopped answering."))


class Links:
    """Each worker has one at most."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._by_worker: dict[str, Link] = {}

    @property
    def by_worker(self) -> Mapping[str, Link]:
        return self._by_worker

    def begin(self, link_id: str, boot: Boot, key_id: str | None) -> Link:
        if earlier := self._by_worker.get(boot[0]):
            earlier.close()
        begun = self._by_worker[boot[0]] = Link(link_id, boot, key_id, self._changed)
        return begun

    def open_to(self, boot: Boot) -> Link | None:
        found = self._by_worker.get(boot[0])
        return found if found and found.is_open and found.boot == boot else None

    def standing(self, link_id: str, key_id: str | None) -> Link:
        for each in self._by_worker.values():
            if (each.id, each.key_id) == (link_id, key_id):
                return each
        detail = f"This key has no link {quoted(link_id)}. Ask for orders under a new id."
        raise Rejection(409, "link_ended", detail)

    def _changed(self, changed: Link) -> None:
        if changed.closed.is_set():
            del self._by_worker[changed.worker]
        self._on_change()
