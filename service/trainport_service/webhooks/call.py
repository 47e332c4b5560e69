"""One POST to a webhook. httpcore makes it, which knows of neither redirects nor proxies."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from ipaddress import ip_address
from typing import Any

import httpcore

from trainport.version import __version__
from trainport_service.errors import quoted
from trainport_service.webhooks.guard import ADVICE, Guard, parse_url

TIMEOUT_SECONDS = 15
CONNECT_SECONDS = 4


@dataclass(frozen=True)
class Miss:
    """Why a call failed. It holds nothing that the target wrote, but for the status."""

    cause: str
    is_final: bool = False


class _NotPermitted(Exception):
    pass


def look_up(host: str) -> Sequence[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


@dataclass
class GuardedNetwork(httpcore.AsyncNetworkBackend):
    """Looks a name up once and connects to the very address that it checked."""

    guard: Guard
    threads: Executor
    """For lookups alone, so that a slow name server holds up nothing else."""
    resolve: Callable[[str], Sequence[str]] = look_up
    inner: httpcore.AsyncNetworkBackend = httpcore.AnyIOBackend()  # noqa: RUF009

    async def connect_tcp(
        self, host: str, port: int, *_: Any, **__: Any
    ) -> httpcore.AsyncNetworkStream:
        found = await asyncio.get_running_loop().run_in_executor(self.threads, self.resolve, host)
        failure: Exception = _NotPermitted(host)
        for address in map(ip_address, found):
            if self.guard.permits(address):
                try:
                    return await self.inner.connect_tcp(str(address), port, CONNECT_SECONDS)
                except (httpcore.ConnectError, httpcore.ConnectTimeout) as error:
                    failure = error
        raise failure


@dataclass
class Caller:
    network: GuardedNetwork
    timeout_seconds: float = TIMEOUT_SECONDS

    @cached_property
    def tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    async def post(self, url: str, headers: dict[str, str], body: str) -> Miss | None:
        try:
            async with asyncio.timeout(self.timeout_seconds):
                status = await self._status(url, headers, body)
        except _NotPermitted as host:
            return Miss(f"{quoted(str(host))} has no public address. {ADVICE}", is_final=True)
        except (TimeoutError, httpcore.TimeoutException):
            return Miss("The target did not answer in time.")
        except (socket.gaierror, UnicodeError):
            return Miss("The host's name is not known.")
        except httpcore.ProtocolError:
            return Miss("The target's answer is not HTTP, or was cut short.")
        except (httpcore.NetworkError, OSError) as error:
            return Miss(f"The connection failed: {str(error) or 'it was closed'}.")
        if 200 <= status < 300:
            return None
        note = " Redirects are not followed." if 300 <= status < 400 else ""
        return Miss(f"The target answered {status}.{note}", is_final=status == 410)

    async def _status(self, text: str, headers: dict[str, str], body: str) -> int:
        url = parse_url(text)
        if url is None:
            raise _NotPermitted(text)
        target = httpcore.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        )
        own = {
            "Host": url.netloc.decode(),
            "Content-Type": "application/json",
            "User-Agent": f"Trainport/{__version__}",
        }
        tls = self.tls if url.scheme == "https" else None
        # The reply's body is never read, and httpcore takes at most 100 KiB of headers.
        async with (
            httpcore.AsyncHTTPConnection(
                target.origin, tls, network_backend=self.network
            ) as connection,
            connection.stream(
                "POST", target, headers=[*(own | headers).items()], content=body.encode()
            ) as reply,
        ):
            return reply.status
