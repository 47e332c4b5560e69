"""The names that programs use beside the HTTP API: commands, flags, variables and the client."""

import inspect

import typer

import trainport
from trainport.cli import build_app


def public_names():
    return sorted({*_command_names(), *_python_names()})


def commands():
    """Each with the words that call it, `trainport` itself first."""
    found = [("trainport", typer.main.get_command(build_app()))]
    for path, command in found:
        inner = getattr(command, "commands", {})
        found += [(f"{path} {name}", each) for name, each in inner.items()]
    return found


def flags_of(command):
    return [each for each in command.params if each.param_type_name == "option"]


def _command_names():
    for path, command in commands():
        yield path
        for flag in flags_of(command):
            for name in (*flag.opts, *flag.secondary_opts, flag.envvar):
                yield f"{path} {name or ''}".strip()


def _python_names():
    yield from (f"trainport.{name}" for name in trainport.__all__)
    for name, method in inspect.getmembers(trainport.Client, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            for place, parameter in enumerate(inspect.signature(method).parameters.values()):
                is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                yield f"Client.{name}({parameter.name}{f' at {place}' * is_positional})"
