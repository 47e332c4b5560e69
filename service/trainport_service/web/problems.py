"""Turns every error into an RFC 9457 problem, or under OpenAI's protocol into its error."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import iter_route_contexts
from sqlalchemy.exc import DBAPIError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path
from starlette.types import Scope

from trainport.refusal import Refusal
from trainport.resources import FieldError, Problem
from trainport_service.errors import HOW_TO_FREE_SPACE, Rejection, is_disk_full, quoted
from trainport_service.web import openai_errors
from trainport_service.web.validation import explain, invalid

MEDIA_TYPE = "application/problem+json"
# As RFC 9110 names them, and Python only from 3.13 on.
_TITLES = {413: "Content Too Large", 422: "Unprocessable Content"}


def problem_response(
    scope: Scope, rejection: Rejection, headers: Mapping[str, str] | None = None
) -> Response:
    if rejection.status == 429:
        headers = {"Retry-After": "1", **(headers or {})}
    if openai_errors.applies_to(scope["path"]):
        return openai_errors.response(rejection, headers)
    problem = Problem(
        title=_TITLES.get(rejection.status) or HTTPStatus(rejection.status).phrase,
        status=rejection.status,
        code=rejection.code,
        detail=rejection.detail,
        errors=rejection.errors,
    )
    return Response(problem.model_dump_json(), rejection.status, headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    for kind in (Rejection, Refusal, RequestValidationError, ClientDisconnect, OSError, DBAPIError):
        app.add_exception_handler(kind, _on_error)
    app.add_exception_handler(HTTPException, _on_http_error)
    app.add_exception_handler(Exception, _on_bug)


async def _on_error(request: Request, error: Exception) -> Response:
    match error:
        case Rejection():
            rejection = error
        case Refusal():
            rejection = invalid([FieldError(field=error.field, message=error.message)])
        case RequestValidationError():
            rejection = invalid(explain(error, request.scope["route"]))
        case ClientDisconnect():
            rejection = Rejection(400, "incomplete_body", "The body broke off. Send it again.")
        case _ if is_disk_full(error):
            detail = f"The service's disk is full, so nothing was changed. {HOW_TO_FREE_SPACE}"
            rejection = Rejection(507, "disk_full", detail)
        case _:
            raise error
    return problem_response(request.scope, rejection)


async def _on_http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path, detail, headers = request.scope["path"], error.detail, error.headers
    if error.status_code == 404:
        detail = f"There is nothing at {quoted(path)}. /docs lists the routes."
    elif error.status_code == 405:
        allowed = ", ".join(_methods_at(request.app, path)) or "GET"
        detail = f"{quoted(path)} does not take {request.method}. Use {allowed}."
        headers = {"Allow": allowed}
    code = HTTPStatus(error.status_code).name.lower()
    return problem_response(request.scope, Rejection(error.status_code, code, detail), headers)


async def _on_bug(request: Request, error: Exception) -> Response:
    detail = "This is a fault in the service. Its log has the cause."
    return problem_response(request.scope, Rejection(500, "internal_error", detail))


def _methods_at(app: FastAPI, path: str) -> list[str]:
    """The router names only the methods of the first route that has this path."""
    return sorted(
        method
        for route in iter_route_contexts(app.routes)
        if route.path and compile_path(route.path)[0].match(path)
        for method in route.methods or ()
    )
