"""Flags and arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def variable_for(name: str) -> str:
    return "TRAINPORT_" + name.lstrip("-").replace("-", "_").upper()


def flag(name: str, *aliases: str, help: str, **options: Any) -> Any:
    """A Typer option that is also read from its `TRAINPORT_*` variable."""
    return typer.Option(
        name, *aliases, help=help, envvar=variable_for(name), show_envvar=False, **options
    )


JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
JobOrGroupId = Annotated[
    str, typer.Argument(metavar="ID", help="A job's, comparison's or sweep's id.")
]
Bundle = Annotated[
    Path | None,
    flag("--bundle", metavar="DIR", help="A folder of code for the custom parts or the script."),
]
Url = Annotated[str, flag("--url", metavar="URL", help="The service's address.")]
ApiKey = Annotated[
    str | None,
    flag(
        "--api-key",
        metavar="KEY",
        show_default=False,
        help="Your key. TRAINPORT_API_KEY keeps it out of the list of processes.",
    ),
]
Json = Annotated[bool, flag("--json", help="Print JSON, for scripts.")]
Limit = Annotated[
    int, flag("--limit", "-n", min=0, max=10**9, metavar="N", help="The most; 0 for all.")
]
Watch = Annotated[bool, flag("--watch", "-w", help="Show the losses until the job ends.")]
