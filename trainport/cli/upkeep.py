"""The commands that keep a service's data safe and small."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize

from trainport.cli.connected import connected
from trainport.cli.options import Json, flag
from trainport.cli.output import Failure, out, print_json, say
from trainport.cli.programs import DatabaseUrl, DataDir, Storage, become, environment
from trainport.client import Client
from trainport.settings import ServiceSettings

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def backup(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Copy the service's database and files, as of one moment. The service may be running."""
    become("service.upkeep", environment(ServiceSettings, context.params), "backup", str(folder))


def restore(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The backup.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    storage: Storage = None,
) -> None:
    """Fill an empty data folder and an empty database, SQLite or PostgreSQL, from a backup."""
    become("service.upkeep", environment(ServiceSettings, context.params), "restore", str(folder))


def move_storage(
    context: typer.Context,
    storage: Annotated[str, typer.Argument(metavar="TO", help="s3://BUCKET/PREFIX, or local.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Move a stopped service's files into a bucket, or back. It goes on where it was cut off."""
    become("service.upkeep", environment(ServiceSettings, context.params), "move")


@connected
def prune(
    client: Client,
    older_than: Annotated[
        str, flag("--older-than", metavar="AGE", help="Since the job's end: 90m, 12h, 30d or 8w.")
    ],
    dry_run: Annotated[bool, flag("--dry-run", help="Only count what would go.")] = False,
    as_json: Json = False,
) -> None:
    """Delete every owner's jobs that ended long ago, with their files. Only for admins."""
    age = re.fullmatch(r"(\d{1,8}(?:\.\d+)?)([smhdw])", older_than)
    if age is None:
        raise Failure(f"--older-than cannot be {older_than!r}. Give an age such as 12h or 30d.")
    pruned = client.prune(timedelta(**{_UNITS[age[2]]: float(age[1])}), dry_run=dry_run)
    if as_json:
        print_json({"jobs": pruned.jobs, "size_bytes": pruned.size_bytes, "dry_run": dry_run})
        return
    size = ByteSize(pruned.size_bytes).human_readable(decimal=True, separator=" ")
    jobs = f"{pruned.jobs:,} job{'s' * (pruned.jobs != 1)}"
    verb, span = "Would delete" if dry_run else "Deleted", f"{age[1]} {_UNITS[age[2]]}"
    span = span.removesuffix("s") if age[1] == "1" else span
    say(out, f"{verb} {jobs}, with {size} of files, that ended at least {span} ago.")
