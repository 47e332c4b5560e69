"""The commands that show what a cluster has."""

from collections import Counter
from typing import Annotated

import typer

from trainport.addresses import DEFAULT_URL
from trainport.cli.connected import connected, left_to_subcommand
from trainport.cli.options import ApiKey, Json, Url
from trainport.cli.output import err, out, print_json, print_table, say
from trainport.cli.views import ago
from trainport.client import Client
from trainport.resources import ModelInfo, Worker

WorkerName = Annotated[str, typer.Argument(metavar="NAME", help="The worker's name.")]

workers = typer.Typer(subcommand_metavar="[drain|undrain|remove NAME]")


@workers.callback(invoke_without_command=True)
def _list_workers(
    context: typer.Context, as_json: Json = False, url: Url = DEFAULT_URL, api_key: ApiKey = None
) -> None:
    """List the workers and their devices."""
    if left_to_subcommand(context):
        return
    with Client(url, api_key=api_key) as client:
        found = client.workers()
    if as_json:
        print_json(found)
    elif found:
        _print_workers(found)
    else:
        say(err, "No workers. Start one with `trainport worker`.")


@workers.command()
@connected
def drain(client: Client, name: WorkerName, as_json: Json = False) -> None:
    """Give a worker no new jobs."""
    _report(client.drain(name), as_json)


@workers.command()
@connected
def undrain(client: Client, name: WorkerName, as_json: Json = False) -> None:
    """Let a drained worker take jobs again."""
    _report(client.undrain(name), as_json)


@workers.command()
@connected
def remove(client: Client, name: WorkerName, as_json: Json = False) -> None:
    """Forget a worker that is offline."""
    client.remove_worker(name)
    print_json({"name": name, "deleted": True}) if as_json else say(out, f"{name} removed")


@connected
def models(client: Client, as_json: Json = False) -> None:
    """List the models that can be trained, with their defaults."""
    found = client.models()
    if as_json:
        print_json(found)
    else:
        headers = ["NAME", "INPUTS", "EPOCHS", "BATCH", "OPTIMIZER", "OPTIONS"]
        print_table(headers, map(_model_row, found), wrap=["INPUTS", "OPTIONS"])


def _report(worker: Worker, as_json: bool) -> None:
    if as_json:
        print_json(worker)
        return
    held = _jobs_on(worker)
    running = f", and runs {', '.join(held)}" if held else ""
    say(out, f"{worker.name} is {_status(worker)}{running}")


def _jobs_on(worker: Worker) -> list[str]:
    """And the endpoints."""
    return list(dict.fromkeys(filter(None, (d.job_id or d.endpoint for d in worker.devices))))


def _status(worker: Worker) -> str:
    return "offline, drained" if worker.drained and worker.status == "offline" else worker.status


def _print_workers(found: list[Worker]) -> None:
    rows = [_worker_row(worker) for worker in found]
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    cells = ([row[header] or "-" for header in headers] for row in rows)
    print_table(headers, cells, wrap=["NAME", "JOBS", "DEVICES"])
    for worker in found:
        for problem in worker.problems:
            where = " ".join(filter(None, [worker.name, problem.device]))
            say(out, f"{where} takes no work ({problem.code}). {problem.message}", "yellow")


def _worker_row(worker: Worker) -> dict[str, str]:
    kinds = Counter(device.name for device in worker.devices)
    loads = [d.utilization_percent for d in worker.devices if d.utilization_percent is not None]
    measured = [d for d in worker.devices if d.memory_used_bytes is not None]
    used = sum(device.memory_used_bytes or 0 for device in measured) / 2**30
    total = sum(device.memory_bytes or 0 for device in measured) / 2**30
    return {
        "NAME": worker.name,
        "STATUS": _status(worker),
        "FREE": f"{worker.free_devices}/{len(worker.devices)}",
        "LOAD": f"{sum(loads) / len(loads):.0f}%" if loads else "",
        "MEMORY": f"{used:.1f}/{total:.0f} GiB" if measured else "",
        "SEEN": ago(worker.last_seen_at),
        "JOBS": " ".join(_jobs_on(worker)),
        "DEVICES": ", ".join(f"{n} {worker.accelerator} ({name})" for name, n in kinds.items()),
    }


def _model_row(model: ModelInfo) -> list[str]:
    defaults = model.defaults
    optimizer = "{name} {lr:g}".format_map(defaults["optimizer"])
    counts = [str(defaults["epochs"]), str(defaults["batch_size"])]
    return [model.name, ", ".join(model.inputs), *counts, optimizer, ", ".join(model.options)]
