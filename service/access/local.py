"""Who may call. The service is open, so it keeps to its own machine and away from web pages."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from service.errors import Rejection, quoted
from service.problems import problem_response


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


class LocalOnly:
    """Any page in a browser can send requests to loopback. `Host` and `Origin` give it away."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = _foreign(Headers(scope=scope)) if scope["type"] == "http" else None
        await (problem_response(rejection) if rejection else self._app)(scope, receive, send)


def _foreign(headers: Headers) -> Rejection | None:
    host = headers.get("host", "localhost").lower()
    try:
        name = urlsplit(f"//{host}").hostname
    except ValueError:
        name = None
    if not name or not is_loopback(name):
        return Rejection(
            403,
            "foreign_host",
            f"This service is open, so it does not answer to the Host {quoted(host)}. "
            "Call it as localhost or 127.0.0.1, through an SSH tunnel if need be.",
        )
    origin = headers.get("origin")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        return Rejection(
            403,
            "foreign_origin",
            f"This service is open, so it takes no requests from pages at {quoted(origin)}. "
            "Call it from its own pages or from a program.",
        )
    return None
