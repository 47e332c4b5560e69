"""`trainport me`, and `trainport keys`, which works on the database and needs no service."""

import subprocess
from typing import Annotated

import typer
from pydantic import ValidationError

from trainport.cli.connected import connected
from trainport.cli.options import Json, flag
from trainport.cli.output import Failure, err, print_json, print_table, say
from trainport.cli.programs import DatabaseUrl, DataDir, environment
from trainport.cli.supervisor import command_line
from trainport.client import Client
from trainport.keys import PREFIX, Grant, Key, KeyReport, KeyRequest, Role, digest, new_secret
from trainport.settings import ServiceSettings

keys_app = typer.Typer(
    no_args_is_help=True,
    help="Make, list and revoke API keys. Run this on the service's machine, as its account.",
)


@connected
def me(client: Client, as_json: Json = False) -> None:
    """Show who you are to the service, and what you may do."""
    caller = client.me()
    if as_json:
        print_json(caller)
        return
    code, limit = "yes" if caller.allow_code else "no", str(caller.max_devices or "any")
    print_table(
        ["OWNER", "ROLE", "CODE", "MAX DEVICES"], [[caller.owner, caller.role, code, limit]]
    )


@keys_app.command()
def create(
    owner: Annotated[
        str, typer.Argument(metavar="OWNER", help="Whose key it is: a person, a team or a machine.")
    ],
    role: Annotated[Role, flag("--role", help="What the key may do.")] = "user",
    # Not TRAINPORT_ALLOW_CODE, which is set for the service and would give every key a shell.
    allow_code: Annotated[
        bool,
        typer.Option(
            "--allow-code",
            envvar="TRAINPORT_KEY_ALLOW_CODE",
            help="Let it submit jobs that run their own code.",
        ),
    ] = False,
    max_devices: Annotated[
        int | None,
        flag(
            "--max-devices",
            metavar="N",
            min=1,
            max=1_000_000,
            help="The most devices that the owner's jobs hold at once. By default as before.",
        ),
    ] = None,
    no_quota: Annotated[
        bool, flag("--no-quota", help="Do not give it the quota that the owner has now.")
    ] = False,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Print a new key. From the first one on, the service answers only to keys."""
    if max_devices and no_quota:
        raise Failure("Give --max-devices or --no-quota, not both.")
    if role == "worker" and (allow_code or max_devices):
        say(err, "A worker's key submits no jobs, so --allow-code and --max-devices are left out.")
        allow_code, max_devices = False, None
    try:
        grant = Grant(owner=owner, role=role, allow_code=allow_code, max_devices=max_devices)
    except ValidationError:
        raise Failure(
            "OWNER must be 1 to 64 letters, digits and . _ @ + -, and begin with a letter or digit."
        ) from None
    secret = new_secret()
    request = KeyRequest(action="create", grant=grant, lifts_quota=no_quota, sha256=digest(secret))
    report, place = _send(request, data_dir, database_url)
    print(secret)
    say(err, f"Made {report.keys[0].id} for {owner} ({role}) in {place}. It is shown only once.")
    if role != "worker" and owner in report.quotas:
        source = " It ends once the keys that have one are revoked." if no_quota else ""
        say(err, _quota_of(owner, report) + source)


@keys_app.command("list")
def list_keys(
    data_dir: DataDir = None, database_url: DatabaseUrl = None, as_json: Json = False
) -> None:
    """List every key's id and rights, oldest first."""
    report, place = _send(KeyRequest(action="list"), data_dir, database_url)
    if as_json:
        print_json(report.keys)
    elif report.keys:
        headers = ["ID", "OWNER", "ROLE", "CODE", "MAX DEVICES", "CREATED (UTC)", "REVOKED"]
        print_table(headers, map(_row, report.keys))
    else:
        say(err, f"There is no key in {place}, so its service is open.")


@keys_app.command()
def revoke(
    key: Annotated[
        str | None, typer.Argument(metavar="[KEY]", help="The key's id, or the key itself.")
    ] = None,
    all_of: Annotated[
        str | None, flag("--all-of", metavar="OWNER", help="Revoke every key of this owner.")
    ] = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """End a key's access, and its open calls, within a second. Its owner's jobs go on."""
    if (key is None) == (all_of is None):
        raise Failure("Give a key's id, or else --all-of OWNER. `trainport keys list` shows both.")
    if not (key or all_of or "").isprintable():
        raise Failure("That is no key's id or owner. `trainport keys list` shows both.")
    if key and key.startswith(PREFIX):
        request = KeyRequest(action="revoke", sha256=digest(key))
    else:
        request = KeyRequest(action="revoke", key_id=key, owner=all_of)
    report, place = _send(request, data_dir, database_url)
    if not report.keys:
        advice = "`trainport keys list` shows their ids, and --all-of takes an owner."
        raise Failure(f"There is no such key in {place}. {advice}")
    for revoked in report.keys:
        say(err, f"{revoked.id} of {revoked.owner} ({revoked.role}) is revoked.")
    if key and (revoked := report.keys[0]).max_devices:
        say(err, _quota_of(revoked.owner, report))


def _quota_of(owner: str, report: KeyReport) -> str:
    if owner not in report.quotas:
        return f"{owner} now has no quota. A new key with --max-devices sets one."
    return f"The quota of {owner}, in devices at a time, is {report.quotas[owner]}."


def _send(
    request: KeyRequest, data_dir: str | None, database_url: str | None
) -> tuple[KeyReport, str]:
    """The report, and words for the database: a mistyped --data-dir should be noticed."""
    variables = environment(ServiceSettings, {"data_dir": data_dir, "database_url": database_url})
    result = subprocess.run(
        command_line("service.keys"),
        input=request.model_dump_json().encode(),
        env=variables,
        capture_output=True,
    )
    if result.returncode:
        raise Failure(result.stderr.decode(errors="replace").strip())
    place = "the database" if database_url else data_dir or str(ServiceSettings().data_dir)
    return KeyReport.model_validate_json(result.stdout), place


def _row(key: Key) -> list[str]:
    times = [f"{time:%Y-%m-%d %H:%M}" if time else "" for time in (key.created_at, key.revoked_at)]
    code = "yes" if key.allow_code else "no"
    return [key.id, key.owner, key.role, code, str(key.max_devices or ""), *times]
