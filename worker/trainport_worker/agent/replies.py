"""What the service's answers mean to the worker."""

from collections.abc import Awaitable, Iterator
from typing import TypeVar

import httpx

from trainport.transport import certificate_advice

Result = TypeVar("Result")


class Unavailable(Exception):
    """No answer, or one that may be different next time."""


class Refused(Exception):
    """The service understood, and said no."""


class Revoked(Refused):
    """What the call was about is gone, or no longer this worker's."""


class ServiceFull(Refused):
    pass


class StorageLost(ServiceFull):
    """The bucket has taken nothing for minutes. As with a full disk, only an operator can help."""


class BucketAway(Unavailable):
    pass


class KeyRefused(Exception):
    """The service will not have this worker. No other call can succeed, so the worker ends."""


class BadKey(Unavailable):
    """Other calls only wait: `sync` meets the same answer, and ends them all at once."""


def pauses() -> Iterator[float]:
    """Seconds between retries. They stay short, so that a restarted service hears in time."""
    yield from (0.05, 0.1, 0.25)
    while True:
        yield 0.5


async def checked(call: Awaitable[httpx.Response], *, may_redirect: bool = False) -> httpx.Response:
    try:
        reply = await call
        if reply.is_success:
            return reply
        await reply.aread()
    except httpx.HTTPError as error:
        why = str(error) or type(error).__name__
        raise Unavailable(f"{why} {certificate_advice(why)}".strip()) from error
    status = reply.status_code
    if may_redirect and status == httpx.codes.TEMPORARY_REDIRECT:
        return reply
    if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
        raise Refused("the request is too large; raise the limit of the proxy in between")
    # Anything but a problem document comes from a proxy, and says nothing about the assignment.
    if not reply.headers.get("content-type", "").startswith("application/problem+json"):
        raise Unavailable(f"HTTP {status}")
    problem = reply.json()
    detail, code = problem["detail"], problem.get("code")
    if status == httpx.codes.UNAUTHORIZED or code == "wrong_role":
        raise BadKey(detail.partition(". ")[0] + ".")  # The rest is advice for users.
    if code == "storage_unavailable":
        raise BucketAway(detail)
    is_gone = status in (httpx.codes.NOT_FOUND, httpx.codes.CONFLICT)
    if is_gone or code in ("not_assigned", "invalid_range"):
        raise Revoked(detail)
    if status == httpx.codes.INSUFFICIENT_STORAGE:
        raise ServiceFull(detail)
    if status == httpx.codes.UNPROCESSABLE_ENTITY:
        raise Refused(detail)
    raise Unavailable(detail)
