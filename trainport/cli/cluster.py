"""The commands that show what a cluster has."""

from collections import Counter

import typer

from trainport.cli.options import Json, Url
from trainport.cli.output import err, print_json, print_table, say
from trainport.cli.views import ago
from trainport.client import Client
from trainport.resources import ModelInfo, Worker
from trainport.settings import DEFAULT_URL

workers_app = typer.Typer(subcommand_metavar="")


@workers_app.callback(invoke_without_command=True)
def workers(context: typer.Context, as_json: Json = False, url: Url = DEFAULT_URL) -> None:
    """List the workers and their devices."""
    if context.invoked_subcommand:
        return
    with Client(url) as client:
        found = client.workers()
    if as_json:
        print_json(found)
    elif found:
        headers = ["NAME", "STATUS", "FREE", "SEEN", "DEVICES"]
        print_table(headers, map(_worker_row, found), wrap=["NAME", "DEVICES"])
    else:
        say(err, "No workers. Start one with `trainport worker`.")


def models(as_json: Json = False, url: Url = DEFAULT_URL) -> None:
    """List the models that can be trained, with their defaults."""
    with Client(url) as client:
        found = client.models()
    if as_json:
        print_json(found)
    else:
        headers = ["NAME", "INPUTS", "EPOCHS", "BATCH", "OPTIMIZER"]
        print_table(headers, map(_model_row, found), wrap=["INPUTS"])


def _worker_row(worker: Worker) -> list[str]:
    kinds = Counter(device.name for device in worker.devices)
    devices = ", ".join(f"{count} {worker.accelerator} ({name})" for name, count in kinds.items())
    free = f"{worker.free_devices}/{len(worker.devices)}"
    return [worker.name, worker.status, free, ago(worker.last_seen_at), devices]


def _model_row(model: ModelInfo) -> list[str]:
    defaults = model.defaults
    optimizer = "{name} {lr:g}".format_map(defaults["optimizer"])
    counts = [str(defaults["epochs"]), str(defaults["batch_size"])]
    return [model.name, ", ".join(model.inputs), *counts, optimizer]
