"""The commands that fetch or remove what a job has produced."""

import re
from pathlib import Path
from typing import Annotated

import typer

from trainport.cli import groups
from trainport.cli.connected import connected
from trainport.cli.options import JobId, Json, flag
from trainport.cli.output import Failure, err, harmless, out, print_json, say
from trainport.cli.watching import command_for
from trainport.client import Client
from trainport.client.results import inside
from trainport.resources import ENDED

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@connected
def logs(
    client: Client,
    job_id: JobId,
    follow: Annotated[bool, flag("--follow", "-f", help="Go on until the job ends.")] = False,
    tail: Annotated[
        int | None, flag("--tail", "-n", min=0, metavar="N", help="Only the last lines.")
    ] = None,
    rank: Annotated[int | None, flag("--rank", min=0, metavar="N", help="Only this rank.")] = None,
    as_json: Json = False,
) -> None:
    """Print what a job's ranks have printed."""
    pieces = (
        client.follow_logs(job_id, rank=rank, tail=tail)
        if follow
        else [client.logs(job_id, rank=rank, tail=tail)]
    )
    for text in pieces:
        if as_json:
            print_json({"text": text}, indent=None)
        else:
            lines = re.sub(r"\r\n?", "\n", _COLOUR.sub("", text))
            print(harmless(lines), end="", flush=True)


@connected
def download(
    client: Client,
    job_id: JobId,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...",
            help="Artifacts, such as model.onnx, or folders of them; by default all that exist.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        flag("--output", "-o", metavar="DIR", help="The folder; by default one named as the job."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Save a job's weights and other artifacts, checked against their hashes."""
    job = client.job(job_id)
    folder = output or inside(Path(), job.id)
    if folder.exists() and not folder.is_dir():
        raise Failure(f"{folder} is a file. Give a folder as --output.")
    with err.status("Fetching"):
        paths = client.download_all(job_id, *names or (), to=folder)
    if not paths:
        raise Failure(f"{job.id} has no artifacts. Its status is {job.status}.")
    if as_json:
        print_json([_describe(path, folder) for path in paths])
    else:
        for path in paths:
            say(out, str(path))


def _describe(path: Path, folder: Path) -> dict[str, str | int]:
    name = path.relative_to(folder).as_posix()
    return {"name": name, "path": str(path), "size_bytes": path.stat().st_size}


@connected
def delete(
    client: Client,
    item_id: Annotated[str, typer.Argument(metavar="ID", help="The id of what is to go.")],
    as_json: Json = False,
) -> None:
    """Remove a dataset, a file, or an ended job, comparison or sweep with all that it made."""
    if item_id.startswith("ds_"):
        client.delete_dataset(item_id)
    elif item_id.startswith("file_"):
        client.delete_file(item_id)
    elif groups.is_group(item_id):
        groups.delete(client, item_id)
    else:
        job = client.job(item_id)
        if job.status not in ENDED:
            cancel = command_for(client, "cancel", job.id)
            raise Failure(f"{job.id} is {job.status}. End it first: {cancel}")
        client.delete(item_id)
    if as_json:
        print_json({"id": item_id, "deleted": True})
    else:
        say(out, f"{item_id} deleted")
