"""The commands for comparisons and sweeps, and what the job commands do with their ids."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from rich.text import Text

from trainport.cli import group_views, transfer, watching
from trainport.cli.connected import connected
from trainport.cli.options import Bundle, Json, Limit, flag
from trainport.cli.output import (
    ExitCode,
    Failure,
    err,
    harmless,
    out,
    print_json,
    print_newest,
    say,
)
from trainport.cli.views import with_reason
from trainport.client import Client
from trainport.groups import Comparison, Sweep
from trainport.kinds import STRATEGIES
from trainport.resources import AT_REST, ENDED, JobStatus

if TYPE_CHECKING:
    from trainport.cli.spec_file import SpecFile

Status = Annotated[JobStatus | None, flag("--status", help="Only those in this state.")]
Owner = Annotated[str | None, flag("--owner", help="Only this owner's.")]


@connected
def compare(
    client: Client,
    spec: Annotated[
        str,
        typer.Argument(
            metavar="SPEC", help="A job, or {job, variants}: a JSON or YAML file, or - for input."
        ),
    ],
    variants: Annotated[
        str | None,
        flag(
            "--variants",
            metavar="A,B",
            help="Each as STRATEGY or STRATEGY:DEVICES, such as single,ddp:2,ddp:4. "
            "By default single, then dp and ddp on all the devices of the largest worker.",
        ),
    ] = None,
    bundle: Bundle = None,
    no_wait: Annotated[bool, flag("--no-wait", help="Print its id, and return at once.")] = False,
    as_json: Json = False,
) -> None:
    """Time a job on one device and on several, and say which to use."""
    document = _read(spec)
    if "job" not in document.values:
        lines = {("job", *path): line for path, line in document.lines.items()}
        document = replace(document, values={"job": document.values}, lines=lines)
    if stray := sorted(map(str, document.values.keys() - {"job", "variants"})):
        advice = "A comparison has only `job` and `variants`. Move this into `job`, or remove it."
        raise Failure(f"{document.place(stray[0])}: {stray[0]}: {advice}")
    asked = document.values.get("variants") if variants is None else _parse_variants(variants)
    job = _job_of(client, document, bundle)
    with document.locating_refusals():
        comparison = client.submit_comparison(job, asked)
    _report_queued(client, comparison, not no_wait, as_json)


@connected
def sweep(
    client: Client,
    spec: Annotated[
        str,
        typer.Argument(
            metavar="SPEC", help="{job, parameters, ...}: a JSON or YAML file, or - for input."
        ),
    ],
    watch: Annotated[bool, flag("--watch", "-w", help="Show the trials until it ends.")] = False,
    bundle: Bundle = None,
    as_json: Json = False,
) -> None:
    """Search for a job's best settings, and print the sweep's id."""
    document = _read(spec)
    if "job" not in document.values:
        example = '{"job": {"dataset": "mnist"}, "parameters": {"optimizer.lr": [0.001, 0.01]}}'
        raise Failure(f"{document.source} has no `job`. A sweep looks like {example}.")
    request = document.values | {"job": _job_of(client, document, bundle)}
    with document.locating_refusals():
        queued = client.submit_sweep(request)
    _report_queued(client, queued, watch, as_json)


@connected
def comparisons(
    client: Client,
    status: Status = None,
    owner: Owner = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List comparisons, newest first. status, watch, cancel and delete take their ids."""
    found = client.comparisons(status=status, owner=owner)
    print_newest(found, limit, as_json, group_views.print_comparisons, "No comparisons.")


@connected
def sweeps(
    client: Client,
    status: Status = None,
    owner: Owner = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List sweeps, newest first. status, watch, cancel and delete take their ids."""
    found = client.sweeps(status=status, owner=owner)
    print_newest(found, limit, as_json, group_views.print_sweeps, "No sweeps.")


def is_group(item_id: str) -> bool:
    return item_id.startswith(("cmp_", "swp_"))


def show(client: Client, group_id: str, as_json: bool) -> NoReturn:
    group = _fetch(client, group_id)
    print_json(group) if as_json else group_views.print_group(group)
    raise typer.Exit(ExitCode.FAILED if group.status == "failed" else ExitCode.OK)


def follow(client: Client, group_id: str, as_json: bool) -> NoReturn:
    """The news go to standard error, so that standard output holds only the result."""
    is_sweep = _is_sweep(group_id)
    states = client.follow_sweep(group_id) if is_sweep else client.follow_comparison(group_id)
    said: set[tuple[str, str]] = set()
    kind = "sweep" if is_sweep else "comparison"
    with watching.detachable(client, group_id, kind), err.status(group_id) as spinner:
        for group in states:
            if group.status in AT_REST:
                break
            lines = group_views.news(group)
            if group.status_reason and group.status == "queued":
                lines.append((with_reason("queued", group.status_reason), "yellow"))
            for line in lines:
                if line not in said:
                    said.add(line)
                    say(err, *line)
            spinner.update(Text(harmless(_doing(group))))
    print_json(group) if as_json else group_views.print_group(group)
    if not as_json and isinstance(group, Sweep) and group.best and group.best.job_id:
        command = watching.command_for(client, "download", group.best.job_id)
        say(out, f"Get its weights: {command}", "dim")
    raise typer.Exit(watching.exit_code(group))


def cancel(client: Client, group_id: str, no_wait: bool, as_json: bool) -> None:
    is_sweep = _is_sweep(group_id)
    group = (client.cancel_sweep if is_sweep else client.cancel_comparison)(group_id)
    if group.status not in AT_REST and not no_wait:
        with err.status("Waiting for its jobs to checkpoint and stop"):
            group = (client.wait_for_sweep if is_sweep else client.wait_for_comparison)(group_id)
    if as_json:
        print_json(group)
    else:
        say(out, with_reason(f"{group.id} {group.status}", group.status_reason))


def delete(client: Client, group_id: str) -> None:
    group = _fetch(client, group_id)
    if group.status not in ENDED:
        command = watching.command_for(client, "cancel", group.id)
        raise Failure(f"{group.id} is {group.status}. End it first: {command}")
    (client.delete_sweep if _is_sweep(group_id) else client.delete_comparison)(group_id)


def _is_sweep(group_id: str) -> bool:
    return group_id.startswith("swp_")


def _fetch(client: Client, group_id: str) -> Comparison | Sweep:
    return client.sweep(group_id) if _is_sweep(group_id) else client.comparison(group_id)


def _doing(group: Comparison | Sweep) -> str:
    doing = with_reason(group.status, group.status_reason)
    return (
        f"{group.epochs_trained:,} epochs trained; {doing}" if isinstance(group, Sweep) else doing
    )


def _read(spec: str) -> "SpecFile":
    from trainport.cli.spec_file import read_spec  # Here, so that lists start without YAML.

    return read_spec(spec)


def _job_of(client: Client, document: "SpecFile", bundle: Path | None) -> dict[str, Any]:
    from trainport.cli.code_files import with_code

    if not isinstance(job := document.values["job"], dict):
        advice = 'Give the fields of a job, as in {"dataset": "mnist"}.'
        raise Failure(f"{document.place('job')}: job: {advice}")
    lines = {path[1:]: line for path, line in document.lines.items() if path[:1] == ("job",)}
    job = with_code(replace(document, values=job, lines=lines))
    if bundle:
        with transfer.sending("Packing", "Storing") as on_progress:
            job = client.with_bundle(job, bundle, on_progress=on_progress)
    return job


def _parse_variants(text: str) -> list[dict[str, Any]]:
    variants = []
    for item in text.replace(",", " ").split():
        strategy, has_devices, devices = item.partition(":")
        if strategy not in STRATEGIES or (
            has_devices and devices != "all" and not (devices.isdecimal() and len(devices) < 9)
        ):
            raise Failure(f"--variants cannot take {item!r}. Write it as in single,dp,ddp:2.")
        count = int(devices) if devices.isdecimal() else devices or None
        variants.append({"strategy": strategy, "devices": count})
    return variants


def _report_queued(client: Client, group: Comparison | Sweep, watch: bool, as_json: bool) -> None:
    if watch:
        say(err, group.id, "bold")
        follow(client, group.id, as_json)
    print_json(group) if as_json else say(out, group.id)
