"""Trainport: training as a service."""

from importlib import import_module
from typing import TYPE_CHECKING

from trainport.version import __version__

if TYPE_CHECKING:
    from trainport.client import Client
    from trainport.errors import ServiceUnreachable, TrainportError
    from trainport.reporting import report
    from trainport.script_spec import ScriptJobSpec
    from trainport.spec import JobSpec

__all__ = [
    "Client",
    "JobSpec",
    "ScriptJobSpec",
    "ServiceUnreachable",
    "TrainportError",
    "__version__",
    "report",
]

# Imported on first use: the service and every rank load this package, and need no client.
_HOMES = {
    "Client": "client",
    "JobSpec": "spec",
    "ScriptJobSpec": "script_spec",
    "ServiceUnreachable": "errors",
    "TrainportError": "errors",
    "report": "reporting",
}

if not TYPE_CHECKING:  # Else a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
