"""A route that reads its body as strict JSON and knows its query parameters."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute

from trainport.protocol import MAX_REPORT_BATCH_BYTES, ReportBatch
from trainport.refusal import Refusal, suggest
from trainport.script_files import MAX_FILE_SET_BYTES, MAX_FILE_SET_VALUES, FileSet
from trainport_service.database import reserve
from trainport_service.errors import Rejection
from trainport_service.web import strict_json
from trainport_service.web.validation import dotted

MAX_JSON_BYTES = 2**20
_LARGER: dict[Any, tuple[int, int]] = {
    ReportBatch: (MAX_REPORT_BATCH_BYTES, strict_json.MAX_VALUES),
    FileSet: (MAX_FILE_SET_BYTES, MAX_FILE_SET_VALUES),
}


class StrictRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        parameters = _query_names(self.dependant)
        body_type = self.body_field.field_info.annotation if self.body_field else None
        limit, max_values = next(
            (limits for kind, limits in _LARGER.items() if body_type is kind),
            (MAX_JSON_BYTES, strict_json.MAX_VALUES),
        )
        # A job must have ended before it, or what it uses, can be deleted.
        frees_space = self.methods == {"DELETE"} or self.path.endswith(("/cancel", "/prune"))

        async def handle_strictly(request: Request) -> Response:
            reserve.is_allowed.set(frees_space)
            _check_query(request, parameters)
            if body_type:
                request = _JsonRequest(request, await read_body(request, limit), max_values)
            return await handle(request)

        return handle_strictly


class _JsonRequest(Request):
    """A request that is JSON whatever its label says: `curl -d` calls everything a form."""

    def __init__(self, request: Request, body: bytes, max_values: int) -> None:
        headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
        headers.append((b"content-type", b"application/json"))
        super().__init__({**request.scope, "headers": headers}, request.receive)
        self._bytes = body.strip() and body
        self._value = strict_json.parse(body, max_values) if self._bytes else None

    async def body(self) -> bytes:
        return self._bytes

    async def json(self) -> Any:
        return self._value


def _query_names(dependant: Dependant) -> list[str]:
    names = [field.alias for field in dependant.query_params]
    return names + [name for inner in dependant.dependencies for name in _query_names(inner)]


def _check_query(request: Request, known: list[str]) -> None:
    for name in request.query_params:
        if name not in known:
            advice = suggest(name, known) if known else "This route takes none."
            raise Refusal(dotted([name]), f"There is no such query parameter. {advice}")
        if len(request.query_params.getlist(name)) > 1:
            raise Refusal(name, "This query parameter is given twice. Give it once.")


async def read_json_body(request: Request, limit: int, advice: str) -> bytes:
    """For the routes that take JSON or a file. `advice` is for a file that was sent bare."""
    body = await read_body(request, limit, f"Send less, or a file. {advice}")
    if not body.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"[")):
        raise Rejection(400, "invalid_json", f"The body is not JSON. Is it a file? {advice}")
    return body


async def read_body(request: Request, limit: int, advice: str = "Send less.") -> bytes:
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= limit:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise Rejection(413, "too_large", f"The body may have at most {limit // 2**20} MiB. {advice}")
