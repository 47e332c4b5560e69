"""The `trainport` command."""

import io
import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from trainport.cli.output import ExitCode, Failure, NoteHandler, complain
from trainport.concealment import conceal_arguments
from trainport.errors import ServiceUnreachable, TrainportError
from trainport.version import __version__

# Each panel of the help with its commands, as `module.name`: a function, or a Typer of several.
COMMANDS = {
    "Run Trainport": ["programs.up", "programs.serve", "programs.worker"],
    "Jobs": [
        "jobs.submit",
        "scripts.run",
        "jobs.jobs",
        "jobs.status",
        "jobs.spec",
        "jobs.watch",
        "jobs.steps",
        "jobs.pause",
        "jobs.resume",
        "jobs.cancel",
        "webhooks.webhooks",
    ],
    "Experiments": ["groups.compare", "groups.sweep", "groups.comparisons", "groups.sweeps"],
    "Data": ["data.upload", "data.datasets", "data.files"],
    "Results": [
        "results.logs",
        "tracking.tensorboard",
        "reports.report",
        "reports.evaluate",
        "predicting.predict",
        "recommending.recommend",
        "results.download",
        "results.delete",
    ],
    "Serving": ["endpoints.endpoints"],
    "The cluster": ["cluster.models", "cluster.workers", "keys.keys_app", "keys.me"],
    "Upkeep": ["upkeep.backup", "upkeep.restore", "upkeep.move_storage", "upkeep.prune"],
}


def build_app(asked: str | None = None) -> typer.Typer:
    """With only the command that is `asked` for, if it exists, since imports slow every start."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    known = {
        place.partition(".")[2].removesuffix("_app").replace("_", "-"): (panel, *place.split("."))
        for panel, places in COMMANDS.items()
        for place in places
    }
    for name in [asked] if asked and asked in known else known:
        panel, module, attribute = known[name]
        command = getattr(import_module(f"{__name__}.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=panel)
        else:
            settings = getattr(command, "context_settings", None)
            app.command(name, rich_help_panel=panel, context_settings=settings)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"trainport {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Training as a service. Start with `trainport up`, then `trainport submit SPEC --watch`.

    Every flag of a command is also a variable: --data-dir is TRAINPORT_DATA_DIR.
    """


def run(arguments: Sequence[str]) -> None:
    """Carry out a command line, and end with `SystemExit`."""
    log, notes = logging.getLogger("trainport"), NoteHandler()
    log.setLevel(logging.INFO)
    log.addHandler(notes)
    try:
        build_app(next(iter(arguments), None))(arguments, prog_name="trainport")
    except (Failure, TrainportError, OSError, UnicodeError) as error:
        complain(str(error))
        unreachable = isinstance(error, ServiceUnreachable)
        sys.exit(ExitCode.UNREACHABLE if unreachable else ExitCode.REFUSED)
    finally:
        log.removeHandler(notes)


def main() -> None:
    conceal_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    run(sys.argv[1:])
