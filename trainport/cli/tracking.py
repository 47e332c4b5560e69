"""The command that hands jobs' curves to TensorBoard."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from trainport.cli.connected import connected
from trainport.cli.options import Json, flag
from trainport.cli.output import Failure, err, out, print_json, say
from trainport.client import Client


@connected
def tensorboard(
    client: Client,
    job_ids: Annotated[
        list[str], typer.Argument(metavar="JOB...", help="Jobs, comparisons or sweeps.")
    ],
    logdir: Annotated[
        Path, flag("--logdir", metavar="DIR", help="Where each job gets a folder.")
    ] = Path("runs"),
    follow: Annotated[
        bool, flag("--follow", "-f", help="Go on until all have ended or paused.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write jobs' curves as TensorBoard's event files. Run again, it adds only what is new."""
    if logdir.exists() and not logdir.is_dir():
        raise Failure(f"{logdir} is a file. Give a folder as --logdir.")
    hint = f"See them: {shlex.join(['tensorboard', '--logdir', str(logdir)])}"
    if follow:
        say(err, hint, "dim")
    folders = client.tensorboard(job_ids, logdir, follow=follow)
    if as_json:
        print_json([{"id": job_id, "path": str(folder)} for job_id, folder in folders.items()])
        return
    for folder in folders.values():
        say(out, str(folder))
    if not follow:
        say(err, hint, "dim")
