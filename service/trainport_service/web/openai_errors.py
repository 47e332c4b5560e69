"""Refusals as OpenAI's clients read them."""

from collections.abc import Mapping

from fastapi import Response

from trainport.resources import Resource
from trainport_service.errors import Rejection

PREFIX = "/openai/v1"

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The clients would send these again by themselves, and get the same answer.
_FINAL = {409, 504, 507}


class OpenAIErrorDetail(Resource):
    """What went wrong."""

    message: str
    """The cause, and what to do about it."""
    type: str
    """The class of the error, such as `invalid_request_error`."""
    param: str | None
    """The first parameter at fault."""
    code: str
    """The `code` of Trainport's own problems."""


class OpenAIError(Resource):
    """An error in OpenAI's protocol."""

    error: OpenAIErrorDetail
    """The one error."""


def applies_to(path: str) -> bool:
    # Without the version too, for a base URL that lacks it.
    return f"{path}/".startswith("/openai/")


def error_of(rejection: Rejection) -> OpenAIError:
    usual = "server_error" if rejection.status >= 500 else "invalid_request_error"
    detail = OpenAIErrorDetail(
        message=rejection.detail,
        type=_TYPES.get(rejection.status, usual),
        param=rejection.errors[0].field if rejection.errors else None,
        code=rejection.code,
    )
    return OpenAIError(error=detail)


def response(rejection: Rejection, headers: Mapping[str, str] | None) -> Response:
    # Programs catch a bad parameter as `BadRequestError`.
    status = 400 if rejection.code == "invalid_request" else rejection.status
    advice = {"X-Should-Retry": "false"} if status in _FINAL else {}
    body = error_of(rejection).model_dump_json()
    return Response(body, status, advice | dict(headers or {}), "application/json")
