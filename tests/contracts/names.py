"""The names that programs use beside the HTTP API: commands, flags, variables and the client."""

import inspect

import typer

import trainport
from trainport.cli import build_app


def public_names():
    commands = _command_names(typer.main.get_command(build_app()), "trainport")
    return sorted({*commands, *_python_names()})


def _command_names(command, path):
    yield path
    for parameter in command.params:
        if parameter.param_type_name == "option":
            for name in (*parameter.opts, *parameter.secondary_opts, parameter.envvar):
                yield f"{path} {name or ''}".strip()
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command_names(inner, f"{path} {name}")


def _python_names():
    yield from (f"trainport.{name}" for name in trainport.__all__)
    for name, method in inspect.getmembers(trainport.Client, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            for place, parameter in enumerate(inspect.signature(method).parameters.values()):
                is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                yield f"Client.{name}({parameter.name}{f' at {place}' * is_positional})"
