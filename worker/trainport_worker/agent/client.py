"""The worker's calls to the service. All but `sync` retry for as long as the service is away."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import httpx

from trainport.files import sha256_of
from trainport.protocol import StoredFile, SyncReply, SyncRequest
from trainport.transport import certificate_advice, transport_options

log = logging.getLogger(__name__)

_CHUNK_BYTES = 2**20
_JSON = {"Content-Type": "application/json"}
_FILE_TIMEOUT = httpx.Timeout(120, connect=5)
_HOW_TO_GIVE_A_KEY = (
    "Run `trainport keys create NAME --role worker` on the service's machine, and give this worker "
    "the key as --api-key or TRAINPORT_API_KEY."
)
Result = TypeVar("Result")


class Unavailable(Exception):
    """No answer, or one that may be different next time."""


class Refused(Exception):
    """The service understood, and said no."""


class Revoked(Refused):
    """What the call was about is gone, or no longer this worker's."""


class ServiceFull(Refused):
    pass


class KeyRefused(Exception):
    """The service will not have this worker. No other call can succeed, so the worker ends."""


class _BadKey(Unavailable):
    """Other calls only wait: `sync` meets the same answer, and ends them all at once."""


def pauses() -> Iterator[float]:
    """Seconds between retries. They stay short, so that a restarted service hears in time."""
    yield from (0.05, 0.1, 0.25)
    while True:
        yield 0.5


class ServiceClient:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._has_key = api_key is not None
        self.url = httpx.URL(url).copy_with(userinfo=b"")
        self._http = httpx.AsyncClient(
            # A password in the URL would take the key's place.
            base_url=self.url if api_key else url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=httpx.Timeout(15, connect=5),
            limits=httpx.Limits(max_connections=None),
            **transport_options(self.url),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def sync(self, request: SyncRequest) -> SyncReply:
        call = self._http.post(
            "/v1/workers/sync",
            content=request.model_dump_json(),
            headers=_JSON,
            timeout=httpx.Timeout(request.wait_seconds + 5, connect=5),
        )
        try:
            reply = await _checked(call)
        except _BadKey as error:
            fault = f"refused the key. {error}" if self._has_key else "needs a key."
            raise KeyRefused(f"The service at {self.url} {fault} {_HOW_TO_GIVE_A_KEY}") from None
        try:
            return SyncReply.model_validate_json(reply.content)
        except ValueError as error:
            raise Unavailable(f"the reply is not one that this worker knows: {error}") from error

    async def post(self, url: str, body: bytes) -> None:
        await _retried(lambda: _checked(self._http.post(url, content=body, headers=_JSON)))

    async def upload(self, url: str, path: Path, **params: int) -> None:
        sha256 = await asyncio.to_thread(sha256_of, path)
        await _retried(
            lambda: _checked(
                self._http.put(
                    url,
                    params={**params, "sha256": sha256},
                    content=_chunks(path),
                    headers={"Content-Length": str(path.stat().st_size)},
                    timeout=_FILE_TIMEOUT,
                )
            )
        )

    async def download(self, file: StoredFile, path: Path) -> bool:
        """Fetch a file, and say whether it is whole. Twice, to rule out damage on the way."""
        for _ in range(2):
            with suppress(Revoked):
                if await _retried(lambda: self._fetch(file.url, path)) == file.sha256:
                    return True
        return False

    async def _fetch(self, url: str, path: Path) -> str:
        request = self._http.build_request("GET", url, timeout=_FILE_TIMEOUT)
        reply = await _checked(self._http.send(request, stream=True))
        digest = hashlib.sha256()
        try:
            with path.open("wb") as file:
                async for chunk in reply.aiter_bytes(_CHUNK_BYTES):
                    digest.update(chunk)
                    await asyncio.to_thread(file.write, chunk)
        except httpx.HTTPError as error:
            raise Unavailable(repr(error)) from error
        finally:
            await reply.aclose()
        return digest.hexdigest()


async def _retried(call: Callable[[], Awaitable[Result]]) -> Result:
    waits = pauses()
    while True:
        try:
            return await call()
        except Unavailable as error:
            log.debug("Retrying: %s", error)
            await asyncio.sleep(next(waits))


async def _checked(call: Awaitable[httpx.Response]) -> httpx.Response:
    try:
        reply = await call
        if reply.is_success:
            return reply
        await reply.aread()
    except httpx.HTTPError as error:
        why = str(error) or type(error).__name__
        raise Unavailable(f"{why} {certificate_advice(why)}".strip()) from error
    status = reply.status_code
    if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
        raise Refused("the request is too large; raise the limit of the proxy in between")
    # Anything but a problem document comes from a proxy, and says nothing about the assignment.
    if not reply.headers.get("content-type", "").startswith("application/problem+json"):
        raise Unavailable(f"HTTP {status}")
    problem = reply.json()
    detail, code = problem["detail"], problem.get("code")
    if status == httpx.codes.UNAUTHORIZED or code == "wrong_role":
        raise _BadKey(detail.partition(". ")[0] + ".")  # The rest is advice for users.
    if status in (httpx.codes.NOT_FOUND, httpx.codes.CONFLICT) or code == "not_assigned":
        raise Revoked(detail)
    if status == httpx.codes.INSUFFICIENT_STORAGE:
        raise ServiceFull(detail)
    if status == httpx.codes.UNPROCESSABLE_ENTITY:
        raise Refused(detail)
    raise Unavailable(detail)


async def _chunks(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            yield chunk
