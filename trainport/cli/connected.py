"""Gives a command a client, and the flags that say where and as whom it calls."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Any, Concatenate

import typer

from trainport.addresses import DEFAULT_URL
from trainport.cli.options import ApiKey, Url
from trainport.client import Client

_FLAGS = [
    Parameter("url", Parameter.KEYWORD_ONLY, default=DEFAULT_URL, annotation=Url),
    Parameter("api_key", Parameter.KEYWORD_ONLY, default=None, annotation=ApiKey),
]


def connected(command: Callable[Concatenate[Client, ...], None]) -> Callable[..., None]:
    """Typer sees `--url` and `--api-key` in place of the command's first parameter."""

    @wraps(command)
    def run(*, url: str, api_key: str | None, **arguments: Any) -> None:
        with Client(url, api_key=api_key) as client:
            command(client, **arguments)

    own = signature(command)
    parameters = [*list(own.parameters.values())[1:], *_FLAGS]
    run.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def left_to_subcommand(context: typer.Context) -> bool:
    """A flag before a subcommand counts too, or the call would go to another service unnoticed."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: context.params}
    return bool(context.invoked_subcommand)
