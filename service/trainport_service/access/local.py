"""A service with no keys is open, so it keeps to its own machine and away from web pages."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers

from trainport.addresses import is_loopback
from trainport_service.errors import Rejection, quoted


def refuse_foreign(headers: Headers) -> None:
    """Any page in a browser can send requests to loopback. `Host` and `Origin` give it away.

    With keys there is no need: a browser adds no key by itself, as it would a cookie.
    """
    host = headers.get("host", "localhost").lower()
    try:
        name = urlsplit(f"//{host}").hostname
    except ValueError:
        name = None
    if not name or not is_loopback(name):
        raise Rejection(
            403,
            "foreign_host",
            f"This service is open, so it does not answer to the Host {quoted(host)}. "
            "Call it as localhost or 127.0.0.1, or close it with `trainport keys create OWNER`.",
        )
    origin = headers.get("origin")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        raise Rejection(
            403,
            "foreign_origin",
            f"This service is open, so it takes no requests from pages at {quoted(origin)}. "
            "Call it from its own pages or from a program.",
        )
