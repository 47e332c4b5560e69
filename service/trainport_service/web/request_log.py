"""Gives each request an id, which its reply and every log line that it causes carry."""

import logging
import re
import secrets
import time
from collections import Counter
from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainport.keys import PREFIX
from trainport_service.web.metrics import Metrics

logger = logging.getLogger(__name__)

MAX_FAILURES_PER_MINUTE = 20
"""Logged for each route and status. A worker that is refused asks again twice a second."""

_HEADER = b"x-request-id"
_SANE_ID = re.compile(rb"[\w.:-]{1,64}")
_RESOURCE_ID = re.compile(r"[a-z]+_[0-9a-f]{20}")
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
_WORKERS_TAG = "Worker protocol"
_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_name_request)
    logging.basicConfig(
        format="%(asctime)s service: %(message)s%(request)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        handlers=[handler],
    )
    logging.getLogger("trainport_service").setLevel(logging.INFO)


def _name_request(record: logging.LogRecord) -> bool:
    request_id = _request_id.get()
    record.request = f" [{request_id}]" if request_id else ""
    return True


class RequestLog:
    """Counts every request, and logs users' changes and all failures as their replies begin."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics
        self._minute = 0
        self._failures: Counter[tuple[str, str, int]] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id, began = _given_id(scope) or f"req_{secrets.token_hex(6)}", time.monotonic()
        # Never reset: the task ends with the request, and the server may yet log a traceback.
        _request_id.set(request_id)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (_HEADER, request_id.encode())]
                self._note(scope, message["status"], time.monotonic() - began)
            await send(message)

        await self._app(scope, receive, send_with_id)

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        route = scope.get("route")
        template = getattr(route, "path_format", None) or scope.get("template") or "other"
        method = scope["method"] if scope["method"] in _METHODS else "OTHER"
        self._metrics.count_request(method, template, status, seconds)
        note = ""
        if status >= 400:
            count = self._count_failure((method, template, status))
            if count > MAX_FAILURES_PER_MINUTE:
                return
            note = "; no more like it are logged this minute" * (count == MAX_FAILURES_PER_MINUTE)
        elif method in ("GET", "HEAD") or _WORKERS_TAG in getattr(route, "tags", ()):
            return
        # Of the caller's text only what has the shape of an id, so never a misplaced key.
        for name, value in scope.get("path_params", {}).items():
            if _RESOURCE_ID.fullmatch(str(value)):
                template = template.replace(f"{{{name}}}", value)
        by = f" by {caller.owner}" if (caller := scope.get("caller")) else ""
        logger.info("%s %s%s: %d in %.0f ms%s", method, template, by, status, 1000 * seconds, note)

    def _count_failure(self, kind: tuple[str, str, int]) -> int:
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._failures = minute, Counter()
        self._failures[kind] += 1
        return self._failures[kind]


def _given_id(scope: Scope) -> str | None:
    given: bytes = next((value for name, value in scope["headers"] if name == _HEADER), b"")
    return given.decode() if _SANE_ID.fullmatch(given) and PREFIX.encode() not in given else None
