"""The commands that send and list users' datasets and files."""

import re
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal as size

from trainport.cli import data_views, transfer, views
from trainport.cli.connected import connected
from trainport.cli.options import Json, Limit, flag
from trainport.cli.output import (
    ExitCode,
    Failure,
    err,
    out,
    print_json,
    print_newest,
    print_table,
    say,
)
from trainport.client import Client
from trainport.client.forms import Reading, given
from trainport.data_resources import Dataset, File

WEIGHTS_SUFFIX = ".safetensors"
_URL = re.compile(r"\w+://")


@connected
def upload(
    client: Client,
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            help="A table, an .npz, a folder or archive of class folders, or - for standard input. "
            "Or s3://... or hf://datasets/..., which the service fetches itself.",
        ),
    ],
    name: Annotated[
        str | None,
        # Not TRAINPORT_NAME, which names a worker.
        typer.Option(
            "--name",
            envvar="TRAINPORT_UPLOAD_NAME",
            metavar="NAME",
            help="A name for it; by default the file's own.",
        ),
    ] = None,
    in_place: Annotated[
        bool, flag("--in-place", help="Send nothing: PATH lies under the service's --data-root.")
    ] = False,
    as_file: Annotated[
        bool, flag("--file", help="Store it unread, as weights are. A .safetensors always is.")
    ] = False,
    header: transfer.Header = None,
    columns: transfer.Columns = None,
    types: transfer.Types = None,
    missing: transfer.Missing = None,
    delimiter: transfer.Delimiter = None,
    encoding: transfer.Encoding = None,
    decimal: transfer.Decimal = None,
    date_order: transfer.DateOrder = None,
    skip_rows: transfer.SkipRows = None,
    sheet: transfer.Sheet = None,
    as_json: Json = False,
) -> None:
    """Send a dataset and show what was understood of it, or send weights."""
    reading = transfer.reading_options(locals())
    with transfer.restating_refusals(path):
        if as_file or Path(path).suffix.lower() == WEIGHTS_SUFFIX:
            if _URL.match(path):
                raise Failure("Only datasets are imported by URL. Download this file and send it.")
            if in_place or given(reading):
                raise Failure("A file is sent and stored as it is. Of the flags, give only --name.")
            with transfer.on_disk(path) as source, transfer.sending("Sending", "Storing") as show:
                file = client.upload_file(source, name=name, on_progress=show)
            print_json(file) if as_json else _print_file(file)
        else:
            dataset = _add_dataset(client, path, name, in_place, reading)
            print_json(dataset) if as_json else data_views.print_dataset(client, dataset)


@connected
def datasets(
    client: Client,
    dataset_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="The one to show in full.")
    ] = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List the datasets, or show what was understood of one."""
    if dataset_id is None:
        nothing = "No datasets. Send one with `trainport upload`."
        print_newest(client.datasets(), limit, as_json, data_views.print_datasets, nothing)
        return
    dataset = client.dataset(dataset_id)
    print_json(dataset) if as_json else data_views.print_dataset(client, dataset)
    raise typer.Exit(ExitCode.FAILED if dataset.status == "failed" else ExitCode.OK)


@connected
def files(client: Client, limit: Limit = 50, as_json: Json = False) -> None:
    """List the weights and bundles of code that were sent."""
    print_newest(client.files(), limit, as_json, _print_files, "No files.")


def _add_dataset(
    client: Client, path: str, name: str | None, in_place: bool, reading: Reading
) -> Dataset:
    try:
        if _URL.match(path):
            with err.status("Importing"):
                return client.import_dataset(path, name=name, **reading)
        if in_place:
            with err.status("Reading"):
                return client.register_dataset(path, name=name, **reading)
        with transfer.on_disk(path) as source, transfer.sending("Preparing", "Reading") as show:
            return client.upload_dataset(source, name=name, on_progress=show, **reading)
    except KeyboardInterrupt:
        say(err, "Stopped. If it had all arrived, it will be in `trainport datasets`.")
        raise typer.Exit(ExitCode.INTERRUPTED) from None


def _print_file(file: File) -> None:
    say(out, file.id, "bold")
    say(out, f"{file.name}: {size(file.size_bytes)}, SHA-256 {file.sha256}")
    if file.name.lower().endswith(WEIGHTS_SUFFIX):
        say(out, "To start from these weights, give the id as a job's model.weights.", "dim")


def _print_files(found: list[File]) -> None:
    rows = ((f.id, size(f.size_bytes), views.ago(f.created_at), f.owner, f.name) for f in found)
    print_table(["ID", "SIZE", "CREATED", "OWNER", "NAME"], rows, wrap=["NAME"])
