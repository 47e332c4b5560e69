"""Moves files to and from the service or its bucket, in pieces that outlast broken connections.

Each byte is hashed once, in a thread and while others travel.
"""

import asyncio
import base64
import hashlib
import os
import re
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import httpx

from trainport.protocol import StoredFile
from trainport.transfers import PIECE_BYTES, TransferPlan, TransferRequest
from trainport.transport import certificate_advice, transport_options
from trainport_worker.agent.replies import (
    BucketAway,
    Result,
    Revoked,
    StorageLost,
    Unavailable,
    checked,
    pauses,
)

MAX_WHOLE_BYTES = PIECE_BYTES
"""Up to this, a file goes to the service in one request."""
WARN_SECONDS = 10
GIVE_UP_SECONDS = 300
"""An upload waits this long for a bucket that takes nothing. For the service it waits for ever."""
_BLOCK_BYTES = 2**20
_RANGE_BYTES = 4 * PIECE_BYTES
_AT_ONCE_PER_FILE = 4
_AT_ONCE = 16
_TIMEOUT = httpx.Timeout(120, connect=5)
_WORK = re.compile(r"/v1/workers/\w+/[^/]+")

OnTrouble = Callable[[str], None]


class _Restart(Exception):
    """The pieces that were sent are lost."""


class _Damaged(Exception):
    pass


class Transfers:
    def __init__(self, service: httpx.AsyncClient) -> None:
        self.service = service
        # Pieces in memory and ranges under way. Apart, so that neither waits for the other kind.
        self.sending, self.fetching = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_AT_ONCE)
        self._buckets: dict[bytes, httpx.AsyncClient] = {}

    async def close(self) -> None:
        for client in self._buckets.values():
            await client.aclose()

    async def upload(
        self, url: str, path: Path, on_trouble: OnTrouble | None = None, **params: int
    ) -> str:
        """Returns the file's SHA-256."""
        key = secrets.token_hex(16)
        with path.open("rb", buffering=0) as file:
            while True:
                with suppress(_Restart):
                    return await _Upload(self, url, key, file, on_trouble).run(params)
                await asyncio.sleep(0.5)

    async def download(
        self, file: StoredFile, path: Path, on_trouble: OnTrouble | None = None
    ) -> bool:
        """Fetch a file, and say whether it is whole. Twice, to rule out damage on the way."""
        for _ in range(2):
            with suppress(Revoked, _Damaged), path.open("w+b", buffering=0) as target:
                if await _Download(self, file, target, on_trouble).run() == file.sha256:
                    return True
        return False

    async def exchange(
        self,
        method: str,
        url: str,
        body: bytes,
        on_trouble: OnTrouble | None,
        *,
        gives_up: bool = True,
    ) -> bytes:
        """One request to the service that may have to wait for its bucket. Returns the reply."""

        async def call(_: bool) -> bytes:
            headers = {"Content-Length": str(len(body))}
            request = self.service.request(
                method, url, content=_blocks(body), headers=headers, timeout=_TIMEOUT
            )
            return (await checked(request)).content

        return await _Patience(on_trouble, gives_up=gives_up).retried(call)

    async def to_bucket(self, method: str, url: str, **options: Any) -> httpx.Response:
        """With a client that has no key. The caller closes the reply."""
        address = httpx.URL(url)
        if address.netloc not in self._buckets:
            self._buckets[address.netloc] = httpx.AsyncClient(
                timeout=_TIMEOUT, **transport_options(address)
            )
        client = self._buckets[address.netloc]
        try:
            reply = await client.send(client.build_request(method, url, **options), stream=True)
            if reply.is_success:
                return reply
            await reply.aread()
        except httpx.HTTPError as error:
            why = str(error).rstrip(".") or type(error).__name__
            advice = certificate_advice(why)
            raise BucketAway(f"{address.host} does not answer ({why}). {advice}".strip()) from None
        code = found[1] if (found := re.search(r"<Code>(\w+)<", reply.text)) else ""
        if code in ("NoSuchKey", "NoSuchUpload", "InvalidRange"):
            raise _Damaged if method == "GET" else _Restart
        raise BucketAway(f"{address.host} answers HTTP {reply.status_code} {code}".strip() + ".")


class _Patience:
    """Repeats a transfer's calls, and tells of a bucket that stays away."""

    def __init__(self, on_trouble: OnTrouble | None, *, gives_up: bool) -> None:
        self._on_trouble, self._gives_up = on_trouble, gives_up
        self._away_since: float | None = None

    async def retried(self, call: Callable[[bool], Awaitable[Result]]) -> Result:
        """`call` learns whether it has failed before, in which case its URL may have expired."""
        waits, is_retry = pauses(), False
        while True:
            try:
                result = await call(is_retry)
            except Unavailable as error:
                if isinstance(error, BucketAway):
                    self._note(error)
                is_retry = True
                await asyncio.sleep(next(waits))
            else:
                self._away_since = None
                return result

    def _note(self, error: BucketAway) -> None:
        self._away_since = self._away_since or time.monotonic()
        seconds = time.monotonic() - self._away_since
        if self._gives_up and seconds > GIVE_UP_SECONDS:
            raise StorageLost(str(error))
        if self._on_trouble and seconds > WARN_SECONDS:
            self._on_trouble(str(error))
            self._on_trouble = None


class _Upload:
    def __init__(
        self, transfers: Transfers, url: str, key: str, file: BinaryIO, on_trouble: OnTrouble | None
    ) -> None:
        self._transfers, self._url, self._file = transfers, url, file
        self._retried = _Patience(on_trouble, gives_up=True).retried
        self._size_bytes = os.fstat(file.fileno()).st_size
        self._key = key
        self._digest = hashlib.sha256()
        self._plan: TransferPlan | None = None
        self._urls: dict[int, str] = {}

    async def run(self, params: dict[str, Any]) -> str:
        if self._size_bytes <= MAX_WHOLE_BYTES:
            body = await asyncio.to_thread(self._read, 0, self._size_bytes)
            query = params | {"sha256": self._digest.hexdigest()}
            await self._retried(lambda _: self._put(self._url, body, query))
            return self._digest.hexdigest()
        await self._send_pieces(await self._retried(lambda _: self._ask(0)))
        query = params | {"sha256": self._digest.hexdigest(), "upload": self._key}

        async def finish(is_retry: bool) -> None:
            if is_retry:
                await self._ask(0)
            await self._put(self._url, b"", query)

        await self._retried(finish)
        return self._digest.hexdigest()

    async def _send_pieces(self, plan: TransferPlan) -> None:
        at_once, room = _AT_ONCE_PER_FILE if plan.direct else 1, self._transfers.sending
        async with under_way() as tasks:
            for number, start in enumerate(range(0, self._size_bytes, plan.piece_bytes)):
                await room.acquire()
                try:
                    piece = await asyncio.to_thread(self._read, start, plan.piece_bytes)
                    if len(tasks) >= at_once:
                        await tasks.popleft()
                except BaseException:
                    room.release()
                    raise
                tasks.append(asyncio.create_task(self._send(number, piece, plan.direct)))
                tasks[-1].add_done_callback(lambda _: room.release())

    async def _send(self, number: int, piece: bytes, direct: bool) -> None:
        md5 = await asyncio.to_thread(_md5, piece) if direct else ""

        async def send(is_retry: bool) -> None:
            if is_retry or number not in self._urls:
                await self._ask(number)
            if not direct:
                await self._put(self._urls[number], piece)
                return
            headers = {"Content-Length": str(len(piece)), "Content-MD5": md5}
            reply = await self._transfers.to_bucket(
                "PUT", self._urls[number], content=_blocks(piece), headers=headers
            )
            with suppress(httpx.HTTPError):
                await reply.aread()

        await self._retried(send)

    async def _ask(self, first: int) -> TransferPlan:
        work = _WORK.findall(self._url)[0]
        asked = TransferRequest(size_bytes=self._size_bytes, first=first)
        call = self._transfers.service.put(
            f"{work}/uploads/{self._key}", json=asked.model_dump(), timeout=_TIMEOUT
        )
        plan = TransferPlan.model_validate_json((await checked(call)).content)
        if self._plan and self._plan.id != plan.id:
            raise _Restart
        self._plan = plan
        self._urls.update(enumerate(plan.urls, first))
        return plan

    async def _put(self, url: str, body: bytes, query: dict[str, Any] | None = None) -> None:
        headers = {"Content-Length": str(len(body))}
        await checked(
            self._transfers.service.put(
                url, params=query, content=_blocks(body), headers=headers, timeout=_TIMEOUT
            )
        )

    def _read(self, start: int, size_bytes: int) -> bytes:
        piece = os.pread(self._file.fileno(), size_bytes, start)
        self._digest.update(piece)
        return piece


class _Download:
    def __init__(
        self, transfers: Transfers, file: StoredFile, target: BinaryIO, on_trouble: OnTrouble | None
    ) -> None:
        self._transfers, self._file, self._target = transfers, file, target
        self._retried = _Patience(on_trouble, gives_up=False).retried
        self._signed_url: str | None = None
        self._digest = hashlib.sha256()

    async def run(self) -> str:
        """Returns the SHA-256 of what came."""
        size_bytes = self._file.size_bytes
        async with under_way() as tasks:
            for start in range(0, size_bytes, _RANGE_BYTES):
                span = range(start, min(start + _RANGE_BYTES, size_bytes))
                tasks.append(asyncio.create_task(self._fetch(span)))
                if len(tasks) >= _AT_ONCE_PER_FILE:
                    await asyncio.to_thread(self._hash, await tasks.popleft())
            while tasks:
                await asyncio.to_thread(self._hash, await tasks.popleft())
        return self._digest.hexdigest()

    async def _fetch(self, span: range) -> range:
        position = span.start

        async def fetch_rest(is_retry: bool) -> None:
            nonlocal position
            if position == span.stop:
                return
            reply = await self._open({"Range": f"bytes={position}-{span.stop - 1}"}, is_retry)
            # A proxy may answer with the whole file.
            skip = 0 if reply.status_code == httpx.codes.PARTIAL_CONTENT else position
            try:
                async for chunk in reply.aiter_bytes(_BLOCK_BYTES):
                    block = memoryview(chunk)[skip : skip + span.stop - position]
                    skip = max(0, skip - len(chunk))
                    position += await _uninterrupted(self._write, block, position)
                    if len(block) < len(chunk) and position == span.stop:
                        break
            except httpx.HTTPError as error:
                raise Unavailable(repr(error)) from error
            finally:
                await reply.aclose()
            if position < span.stop:
                raise _Damaged

        async with self._transfers.fetching:
            await self._retried(fetch_rest)
        return span

    async def _open(self, headers: dict[str, str], is_retry: bool) -> httpx.Response:
        if is_retry or self._signed_url is None:
            service = self._transfers.service
            request = service.build_request(
                "GET", self._file.url, headers=headers, timeout=_TIMEOUT
            )
            reply = await checked(service.send(request, stream=True), may_redirect=True)
            if not reply.is_redirect:
                return reply
            self._signed_url = reply.headers["Location"]
        return await self._transfers.to_bucket("GET", self._signed_url, headers=headers)

    def _write(self, block: memoryview, position: int) -> int:
        done = 0
        while done < len(block):  # A write that fills the disk is short, and only the next fails.
            done += os.pwrite(self._target.fileno(), block[done:], position + done)
        return done

    def _hash(self, span: range) -> None:
        for start in span[::_BLOCK_BYTES]:
            self._digest.update(os.pread(self._target.fileno(), _BLOCK_BYTES, start))


@asynccontextmanager
async def under_way() -> AsyncIterator[deque[asyncio.Task[Any]]]:
    """Like a task group, but a failure is raised as itself, and when its task's turn comes."""
    tasks: deque[asyncio.Task[Any]] = deque()
    try:
        yield tasks
        while tasks:
            await tasks.popleft()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _uninterrupted(function: Callable[..., Result], *arguments: Any) -> Result:
    """In a thread that is waited for even on a cancel, lest it write to a descriptor reused."""
    call = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    try:
        return await asyncio.shield(call)
    except asyncio.CancelledError:
        await asyncio.gather(call, return_exceptions=True)
        raise


async def _blocks(body: bytes) -> AsyncIterator[bytes]:
    """A whole piece at once would be copied, again and again, as the socket takes bits of it."""
    for start in range(0, len(body), _BLOCK_BYTES):
        yield body[start : start + _BLOCK_BYTES]


def _md5(piece: bytes) -> str:
    return base64.b64encode(hashlib.md5(piece, usedforsecurity=False).digest()).decode()
