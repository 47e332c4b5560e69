"""The commands that run the service and the worker, each as a program of its own."""

import os
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from pydantic import ValidationError
from pydantic_settings import BaseSettings

from trainport.addresses import DEFAULT_URL
from trainport.cli.options import Url, flag, variable_for
from trainport.cli.output import Failure
from trainport.cli.supervisor import command_line, run_together
from trainport.concealment import conceal
from trainport.keys import OWN_WORKER_VARIABLE, digest, new_secret
from trainport.settings import (
    BUCKET_SECRETS,
    HUB_TOKENS,
    MLFLOW_SECRETS,
    ServiceSettings,
    WorkerSettings,
)

# In place of pydantic's messages, which would quote a regular expression.
_FORMATS = {
    "gpus": "Give indices with commas between, such as 0,1",
    "url": "Write it as http://HOST:PORT",
    "name": "Give 1 to 200 printable characters",
    "api_key": "Give the one word that `trainport keys create` printed",
    "advertise_host": "Give a host name or an address",
    "storage": "Write it as s3://BUCKET/PREFIX, with letters, digits and . _ - = only, or as local",
    "allow_source": "Write each as s3://BUCKET/PREFIX or hf://datasets/OWNER/NAME",
    "mlflow_url": "Write it as http://HOST:PORT, and give any login as MLFLOW_TRACKING_USERNAME "
    "and MLFLOW_TRACKING_PASSWORD",
    "mlflow_experiment": "Give 1 to 200 printable characters",
    "cache_limit": "Give a size such as 20GB",
    "warm_memory": "Give a size such as 16GB",
}
_SECRETS = (
    "allow_source",
    "api_key",
    "database_url",
    "mlflow_url",
    "storage",
    "url",
)  # A URL may hold a password.
_KEY = variable_for("api_key")
_DATABASE = (variable_for("database_url"), "PGPASSWORD")


def _setting(name: str, metavar: str, help: str, default: str | bool = False) -> Any:
    """A flag whose text the settings check. Unless `default` says otherwise, it shows theirs."""
    fields = ServiceSettings.model_fields | WorkerSettings.model_fields
    value = fields[name.removeprefix("--").replace("-", "_")].default
    shown = default or (value is not None and str(value))
    return flag(name, metavar=metavar, help=help, show_default=shown)


Text = str | None
DataDir = Annotated[
    Text, _setting("--data-dir", "DIR", "Where jobs and files are kept.", "your data folder")
]
DataRoot = Annotated[
    Text, _setting("--data-root", "DIR", "A shared disk whose datasets are read in place.")
]
Host = Annotated[
    Text,
    _setting("--host", "HOST", "The address to listen on. Until a key is made, only loopback."),
]
Port = Annotated[Text, _setting("--port", "N", "The port; 0 for any free one.")]
DatabaseUrl = Annotated[
    Text, _setting("--database-url", "URL", "The database.", "SQLite in the data folder")
]
Storage = Annotated[
    Text, _setting("--storage", "s3://BUCKET/PREFIX", "Where files are kept.", "the data folder")
]
LeaseSeconds = Annotated[
    Text, _setting("--lease-seconds", "SECONDS", "A worker silent for this long is lost.")
]
Name = Annotated[Text, _setting("--name", "NAME", "The worker's name.", "the host's name")]
Gpus = Annotated[Text, _setting("--gpus", "0,1", "The GPUs to train on.", "all")]
CpuDevices = Annotated[Text, _setting("--cpu-devices", "N", "Train on N CPU slots, not on GPUs.")]
DatasetsDir = Annotated[
    Text, _setting("--datasets-dir", "DIR", "torchvision's root.", "in the data folder")
]
CacheLimit = Annotated[
    Text, _setting("--cache-limit", "SIZE", "The most disk for decoded datasets.", "50GB")
]
WarmMemory = Annotated[
    Text, _setting("--warm-memory", "SIZE", "The most memory for warm models.", "half of it")
]
ExitWhenIdle = Annotated[
    Text, _setting("--exit-when-idle", "SECONDS", "Exit after this long without a job.")
]
AllowCode = Annotated[
    bool, flag("--allow-code", help="Let jobs run users' code: a shell as the worker's account.")
]
AllowWebhooksTo = Annotated[
    Text, _setting("--allow-webhooks-to", "NETWORKS", "Private networks that webhooks may reach.")
]
AllowSource = Annotated[
    list[str] | None,
    _setting("--allow-source", "PREFIX", "Let users import datasets from here. May be repeated."),
]
MlflowUrl = Annotated[
    Text, _setting("--mlflow-url", "URL", "Mirror every job to this MLflow server.")
]
MlflowExperiment = Annotated[
    Text, _setting("--mlflow-experiment", "NAME", "The experiment that their runs go to.")
]
WorkerKey = Annotated[Text, _setting("--api-key", "KEY", "A key made with --role worker.")]
AdvertiseHost = Annotated[
    Text, _setting("--advertise-host", "HOST", "Where other workers' ranks reach this machine.")
]


def up(
    context: typer.Context,
    host: Host = None,
    port: Port = None,
    data_dir: DataDir = None,
    data_root: DataRoot = None,
    database_url: DatabaseUrl = None,
    storage: Storage = None,
    lease_seconds: LeaseSeconds = None,
    allow_code: AllowCode = False,
    allow_webhooks_to: AllowWebhooksTo = None,
    allow_source: AllowSource = None,
    mlflow_url: MlflowUrl = None,
    mlflow_experiment: MlflowExperiment = None,
    name: Name = None,
    gpus: Gpus = None,
    cpu_devices: CpuDevices = None,
    datasets_dir: DatasetsDir = None,
    cache_limit: CacheLimit = None,
    warm_memory: WarmMemory = None,
    advertise_host: AdvertiseHost = None,
    exit_when_idle: ExitWhenIdle = None,
) -> None:
    """Run the service and one worker. Ctrl-C checkpoints the jobs and ends both."""
    # The worker has a credential from the start, so that the first key does not shut it out.
    credential = new_secret()
    # The worker's address is known only once the service listens; until then any will do.
    flags = context.params | {"url": DEFAULT_URL, "api_key": credential}
    service, worker = environment(ServiceSettings, flags), environment(WorkerSettings, flags)
    unused = () if "hf://" in service.get(variable_for("allow_source"), "") else HUB_TOKENS
    service = _without(service, _KEY, *unused) | {OWN_WORKER_VARIABLE: digest(credential)}
    worker = _without(worker, *_DATABASE, *BUCKET_SECRETS, *MLFLOW_SECRETS)
    conceal(_KEY, *_DATABASE, *HUB_TOKENS, *BUCKET_SECRETS, *MLFLOW_SECRETS)
    raise typer.Exit(run_together(service, worker, worker_may_leave=exit_when_idle is not None))


def serve(
    context: typer.Context,
    host: Host = None,
    port: Port = None,
    data_dir: DataDir = None,
    data_root: DataRoot = None,
    database_url: DatabaseUrl = None,
    storage: Storage = None,
    lease_seconds: LeaseSeconds = None,
    allow_code: AllowCode = False,
    allow_webhooks_to: AllowWebhooksTo = None,
    allow_source: AllowSource = None,
    mlflow_url: MlflowUrl = None,
    mlflow_experiment: MlflowExperiment = None,
) -> None:
    """Run the service alone: the API and the queue."""
    become("service", _without(environment(ServiceSettings, context.params), _KEY))


def worker(
    context: typer.Context,
    url: Url = DEFAULT_URL,
    api_key: WorkerKey = None,
    data_dir: DataDir = None,
    data_root: DataRoot = None,
    name: Name = None,
    gpus: Gpus = None,
    cpu_devices: CpuDevices = None,
    datasets_dir: DatasetsDir = None,
    cache_limit: CacheLimit = None,
    warm_memory: WarmMemory = None,
    advertise_host: AdvertiseHost = None,
    allow_code: AllowCode = False,
    exit_when_idle: ExitWhenIdle = None,
) -> None:
    """Run a worker alone: it trains a service's jobs on this machine's devices."""
    become("worker", environment(WorkerSettings, context.params))


def become(program: str, variables: dict[str, str], *arguments: str) -> NoReturn:
    command = [*command_line(program), *arguments]
    os.execve(command[0], command, variables)


def environment(settings: type[BaseSettings], flags: dict[str, Any]) -> dict[str, str]:
    """This process's environment, with the flags that belong to `settings` as its variables."""
    given = {name: flags[name] for name in settings.model_fields if flags.get(name) is not None}
    if prefixes := given.pop("allow_source", None):
        given["allow_source"] = ",".join(prefixes)
    try:
        settings(**given)
    except ValidationError as error:
        faults = (_describe(str(e["loc"][0]), e["input"], e["msg"]) for e in error.errors())
        raise Failure("\n".join(faults)) from error
    variables = os.environ | {variable_for(name): str(value) for name, value in given.items()}
    if "PYTHONPATH" in variables:
        variables["PYTHONPATH"] = _without_current_folder(variables["PYTHONPATH"])
    return variables


def _without(variables: dict[str, str], *names: str) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in names}


def _describe(name: str, value: object, message: str) -> str:
    where = f"--{name.replace('_', '-')} (or {variable_for(name)})"
    fault = "is not valid" if name in _SECRETS else f"cannot be {value!r}"
    return f"{where} {fault}. {_FORMATS.get(name, message)}."


def _without_current_folder(python_path: str) -> str:
    """`PYTHONPATH=.`, or a stray colon in it, would undo `python -P`."""
    here = Path.cwd()
    if here == Path(__file__).resolve().parents[2]:
        return python_path
    folders = python_path.split(os.pathsep)
    return os.pathsep.join(folder for folder in folders if Path(folder).resolve() != here)
