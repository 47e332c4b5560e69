"""The commands that give a model a stable name."""

from typing import Annotated

import typer

from trainport.addresses import DEFAULT_URL
from trainport.cli.connected import connected, left_to_subcommand
from trainport.cli.options import ApiKey, JobId, Json, Url, flag
from trainport.cli.output import Failure, err, out, print_json, print_table, say
from trainport.cli.views import ago
from trainport.client import Client
from trainport.client.endpoints import EndpointSettings
from trainport.endpoints import Endpoint

Name = Annotated[str, typer.Argument(metavar="NAME", help="The endpoint's name.")]

endpoints = typer.Typer(subcommand_metavar="[deploy|show|rollback|delete NAME]")


@endpoints.callback(invoke_without_command=True)
def _list_endpoints(
    context: typer.Context, as_json: Json = False, url: Url = DEFAULT_URL, api_key: ApiKey = None
) -> None:
    """List the endpoints: stable names for trained models."""
    if left_to_subcommand(context):
        return
    with Client(url, api_key=api_key) as client:
        found = client.endpoints()
    if as_json:
        print_json(found)
    elif found:
        _print(found)
    else:
        say(err, "No endpoints. Make one with `trainport endpoints deploy NAME JOB`.")


@endpoints.command()
@connected
def deploy(
    client: Client,
    name: Name,
    job_id: JobId,
    devices: Annotated[
        int | None,
        # Not TRAINPORT_DEVICES, which is for jobs.
        typer.Option(
            "--devices",
            envvar="TRAINPORT_ENDPOINT_DEVICES",
            metavar="0|1",
            help="1 holds a device. A new endpoint has 0, and runs on a CPU.",
        ),
    ] = None,
    idle_seconds: Annotated[
        str | None,
        flag("--idle-seconds", metavar="N|never", help="How long it stays warm; at first 900."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Serve a job's weights under a name, as a new version."""
    settings: EndpointSettings = {} if devices is None else {"devices": devices}
    if idle_seconds is not None:
        if not (idle_seconds.isdecimal() or idle_seconds == "never"):
            raise Failure("--idle-seconds: Give a whole number, or `never`.")
        settings["idle_seconds"] = None if idle_seconds == "never" else int(idle_seconds)
    _report(client.deploy(name, job_id, **settings), as_json)


@endpoints.command()
@connected
def show(client: Client, name: Name, as_json: Json = False) -> None:
    """Show an endpoint with its versions."""
    found = client.endpoint(name)
    _report(found, as_json)
    if not as_json:
        rows = (
            [
                f"{each.version}{' *' * (each.version == found.version)}",
                each.job_id,
                ago(each.created_at),
            ]
            for each in found.versions
        )
        print()
        print_table(["VERSION", "JOB", "MADE"], rows)


@endpoints.command()
@connected
def rollback(
    client: Client,
    name: Name,
    version: Annotated[
        int | None, typer.Argument(metavar="[VERSION]", help="By default the one before.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Serve an earlier version again."""
    _report(client.rollback(name, version), as_json)


@endpoints.command()
@connected
def delete(client: Client, name: Name, as_json: Json = False) -> None:
    """Remove an endpoint with its versions. Their jobs stay."""
    client.delete_endpoint(name)
    print_json({"name": name, "deleted": True}) if as_json else say(out, f"{name} deleted")


def _report(endpoint: Endpoint, as_json: bool) -> None:
    print_json(endpoint) if as_json else _print([endpoint])


def _print(found: list[Endpoint]) -> None:
    rows = (
        [e.name, e.status, str(e.version), e.job_id, str(e.devices), e.worker or "", e.owner]
        for e in found
    )
    print_table(["NAME", "STATUS", "VERSION", "JOB", "DEVICES", "WORKER", "OWNER"], rows)
    for each in found:
        if each.status_reason:
            say(err, f"{each.name}: {each.status_reason}", "dim")
