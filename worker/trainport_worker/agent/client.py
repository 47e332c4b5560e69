"""The worker's calls to the service. All but `sync` retry for as long as the service is away."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable

import httpx

from trainport.protocol import SyncReply, SyncRequest
from trainport.transport import transport_options
from trainport_worker.agent.replies import (
    BadKey,
    KeyRefused,
    Result,
    Unavailable,
    checked,
    pauses,
)
from trainport_worker.agent.transfers import Transfers

log = logging.getLogger(__name__)

_JSON = {"Content-Type": "application/json"}
_HOW_TO_GIVE_A_KEY = (
    "Run `trainport keys create NAME --role worker` on the service's machine, and give this worker "
    "the key as --api-key or TRAINPORT_API_KEY."
)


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
        self._transfers = Transfers(self._http)
        self.upload, self.download = self._transfers.upload, self._transfers.download
        self.exchange = self._transfers.exchange

    async def close(self) -> None:
        await self._transfers.close()
        await self._http.aclose()

    async def sync(self, request: SyncRequest) -> SyncReply:
        call = self._http.post(
            "/v1/workers/sync",
            content=request.model_dump_json(),
            headers=_JSON,
            timeout=httpx.Timeout(request.wait_seconds + 5, connect=5),
        )
        try:
            reply = await checked(call)
        except BadKey as error:
            fault = f"refused the key. {error}" if self._has_key else "needs a key."
            raise KeyRefused(f"The service at {self.url} {fault} {_HOW_TO_GIVE_A_KEY}") from None
        try:
            return SyncReply.model_validate_json(reply.content)
        except ValueError as error:
            raise Unavailable(f"the reply is not one that this worker knows: {error}") from error

    async def read_stream(
        self, url: str, params: dict[str, str], silence_seconds: float
    ) -> AsyncGenerator[bytes]:
        """A reply's body as it comes. Neither this nor `write` is tried again."""
        timeout = httpx.Timeout(silence_seconds, connect=5)
        request = self._http.build_request("GET", url, params=params, timeout=timeout)
        reply = await checked(self._http.send(request, stream=True))
        try:
            async for chunk in reply.aiter_bytes():
                yield chunk
        except httpx.HTTPError as error:
            raise Unavailable(repr(error)) from error
        finally:
            await reply.aclose()

    async def write(self, url: str, body: bytes | AsyncIterable[bytes]) -> None:
        await checked(self._http.post(url, content=body))

    async def post(self, url: str, body: bytes) -> None:
        await _retried(lambda: checked(self._http.post(url, content=body, headers=_JSON)))


async def _retried(call: Callable[[], Awaitable[Result]]) -> Result:
    waits = pauses()
    while True:
        try:
            return await call()
        except Unavailable as error:
            log.debug("Retrying: %s", error)
            await asyncio.sleep(next(waits))
