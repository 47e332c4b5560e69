"""The `trainport` command."""

import io
import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from trainport.cli import cluster, jobs, programs, results
from trainport.cli.output import ExitCode, Failure, NoteHandler, complain
from trainport.errors import ServiceUnreachable, TrainportError
from trainport.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _add(panel: str, *commands: Callable[..., None]) -> None:
    for command in commands:
        app.command(rich_help_panel=panel)(command)


_add("Run Trainport", programs.up, programs.serve, programs.worker)
_add("Jobs", jobs.submit, jobs.jobs, jobs.status, jobs.watch, jobs.pause, jobs.resume, jobs.cancel)
_add("Results", results.logs, results.download, results.delete)
_add("The cluster", cluster.models)
app.add_typer(cluster.workers_app, name="workers", rich_help_panel="The cluster")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"trainport {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Training as a service. Start with `trainport up`, then `trainport submit SPEC --watch`.

    Every flag of a command is also a variable: --data-dir is TRAINPORT_DATA_DIR.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    log = logging.getLogger("trainport")
    log.setLevel(logging.INFO)
    log.addHandler(NoteHandler())
    try:
        app(prog_name="trainport")
    except (Failure, TrainportError, OSError, UnicodeError) as error:
        complain(str(error))
        unreachable = isinstance(error, ServiceUnreachable)
        sys.exit(ExitCode.UNREACHABLE if unreachable else ExitCode.REFUSED)
