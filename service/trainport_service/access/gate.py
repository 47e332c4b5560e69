"""Admits or refuses every request, before any route runs or any of the body is read."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi.routing import iter_route_contexts
from sqlmodel import Session, col, select
from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Mount, compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainport.addresses import is_loopback
from trainport_service.access.identity import LOCAL, Identity
from trainport_service.access.keyring import Keyring
from trainport_service.access.rules import Audience, audience_of
from trainport_service.errors import Rejection, quoted
from trainport_service.runtime import Runtime
from trainport_service.tables import AssignmentRow, WorkerRow
from trainport_service.web.problems import problem_response

logger = logging.getLogger(__name__)

# Readers of these expect an end at any line, and learn the reason when they ask again.
_OPEN_ENDED = ("text/event-stream", "text/plain")


@dataclass(frozen=True)
class _Route:
    pattern: re.Pattern[str]
    template: str
    shown: str
    """Without converters such as `:path`, as the router names it."""
    methods: set[str] | None


class Gate:
    def __init__(
        self, app: ASGIApp, service: Runtime, keyring: Keyring, routes: Sequence[BaseRoute]
    ) -> None:
        self._app = app
        self._service = service
        self._keyring = keyring
        self._routes: list[_Route] = []
        for route in iter_route_contexts(routes):
            if path := route.path:
                below = "/{path:path}" if isinstance(route.original_route, Mount) else ""
                pattern, shown, _ = compile_path(path + below)
                self._routes.append(_Route(pattern, path, shown, route.methods))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        # In place of the router's redirect, which behind a proxy would lead from https to http.
        if scope["raw_path"].endswith(b"/"):  # Not %2F, which may end a name.
            scope["path"] = scope["path"].removesuffix("/") or "/"
        reply = _Reply(send)
        try:
            await self._admit(scope, receive, reply.send)
        except Rejection as rejection:
            if not reply.has_begun:
                refusal = problem_response(scope, rejection, _challenge(rejection))
                await refusal(scope, receive, send)
            elif rejection.status != 401:
                raise
            elif reply.may_end:
                await send({"type": "http.response.body"})
            else:  # It is left unfinished, so that a part cannot pass for the whole.
                logger.info("a reply is cut short, as its caller has lost access")

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        audience, parameters = self._match(scope)
        if audience == "anyone":
            if self._keyring.is_open:
                _refuse_foreign(headers)
            await self._app(scope, receive, send)
            return
        secret = _bearer(headers)
        caller = scope["caller"] = await self._keyring.identify(secret)
        if self._keyring.is_open:
            _refuse_foreign(headers)
        async with self._keyring.while_valid(secret):
            if caller is not LOCAL:
                _require_role(caller, audience)
                if audience == "workers":
                    await self._require_holder(caller, parameters)
            await self._app(scope, receive, send)

    def _match(self, scope: Scope) -> tuple[Audience, dict[str, str]]:
        """Of the route that the router will choose. Only users learn that there is none."""
        method, path = scope["method"], scope["path"]
        for route in self._routes:
            if (not route.methods or method in route.methods) and (
                match := route.pattern.match(path)
            ):
                scope["template"] = route.shown  # For the log, should the router not run.
                return audience_of(method, route.template), match.groupdict()
        return "users", {}

    async def _require_holder(self, caller: Identity, parameters: dict[str, str]) -> None:
        """Work that is unknown has ended, which its route says."""
        if work_id := parameters.get("assignment_id"):
            key_ids = await self._service.read(_key_of_assignment, work_id)
        elif work_id := parameters.get("call_id"):
            holder = self._service.calls.standing(work_id).holder
            assert holder is not None
            key_ids = await self._service.read(_key_of_worker, holder[0])
        else:
            return
        if any(key_id != caller.key_id for key_id in key_ids):
            detail = f"{quoted(work_id)} is for a worker with another key. Stop its processes."
            raise Rejection(403, "not_assigned", detail)


class _Reply:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_begun = self.may_end = False

    async def send(self, message: Message) -> None:
        await self._send(message)
        if message["type"] == "http.response.start":
            headers = Headers(raw=message.get("headers", []))
            is_text = headers.get("content-type", "").startswith(_OPEN_ENDED)
            self.has_begun, self.may_end = True, is_text and "content-length" not in headers
        elif not message.get("more_body"):
            self.may_end = False


def _refuse_foreign(headers: Headers) -> None:
    """Keep web pages from an open service. They can reach loopback, but their headers tell.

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


def _bearer(headers: Headers) -> str | None:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else None


def _challenge(rejection: Rejection) -> dict[str, str]:
    if rejection.status != 401:
        return {}
    error = "" if rejection.code == "missing_key" else ', error="invalid_token"'
    return {"WWW-Authenticate": f'Bearer realm="Trainport"{error}'}


def _require_role(caller: Identity, audience: Audience) -> None:
    if audience == "workers" and caller.role != "worker":
        raise Rejection(
            403,
            "wrong_role",
            f"This route is for workers, and this key's role is {caller.role}. Use a key made by "
            "`trainport keys create NAME --role worker`.",
        )
    if audience != "workers" and caller.role == "worker":
        detail = "A worker's key reaches only its own work. Use a user's or an admin's key."
        raise Rejection(403, "wrong_role", detail)
    if audience == "admins":
        caller.require_admin()


def _key_of_assignment(session: Session, assignment_id: str) -> Sequence[str | None]:
    holder = select(col(WorkerRow.key_id)).join(
        AssignmentRow, col(AssignmentRow.worker_id) == WorkerRow.id
    )
    return session.exec(holder.where(AssignmentRow.id == assignment_id)).all()


def _key_of_worker(session: Session, name: str) -> Sequence[str | None]:
    return session.exec(select(col(WorkerRow.key_id)).where(WorkerRow.name == name)).all()
