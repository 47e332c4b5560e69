"""The command that runs a script with no spec file."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from trainport.cli import transfer, views
from trainport.cli.connected import connected
from trainport.cli.jobs import report_queued
from trainport.cli.options import Json, Watch, flag, variable_for
from trainport.cli.output import Failure, print_json
from trainport.client import Client
from trainport.errors import TrainportError
from trainport.script_spec import is_local

_FLAGS = {
    "script.entrypoint": "SCRIPT",
    "script.args": "ARG",
    "script.inputs": "--input",
    "script.requirements": "--pip",
    "tags": "--tag",
}


def _own(name: str, *aliases: str, **options: Any) -> Any:
    """Its variable is longer, since the plain one may be meant for a worker or another command."""
    variable = variable_for(f"run-{name.lstrip('-')}")
    return typer.Option(name, *aliases, envvar=variable, show_envvar=False, **options)


def _several(name: str, *aliases: str, metavar: str, help: str) -> Any:
    return _own(name, *aliases, metavar=metavar, help=f"{help} May be repeated.")


@connected
def run(
    client: Client,
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A Python file in the project, or a module.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARG]...", help="All that follows is its own.")
    ] = None,
    bundle: Annotated[Path, flag("--bundle", metavar="DIR", help="The project's root.")] = Path(),
    workdir: Annotated[
        str | None, _own("--workdir", metavar="DIR", help="The project's folder to run in.")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        _several(
            "--input",
            "-i",
            metavar="PATH=SOURCE",
            help="Put this at PATH in the project: ./a/local/path, an id, or a path under the "
            "data root. PATH alone sends what is there now, even if git ignores it.",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        _several("--keep", metavar="PATTERN", help="Keep only such files; with `!`, all others."),
    ] = None,
    env: Annotated[
        list[str] | None,
        _several(
            "--env", "-e", metavar="NAME[=VALUE]", help="A variable; by default as it is here."
        ),
    ] = None,
    pip: Annotated[
        list[str] | None,
        _several("--pip", metavar="LINE", help="Such as `timm` or `-r requirements.txt`."),
    ] = None,
    dataset: Annotated[
        str | None, _own("--dataset", metavar="ID|NAME", help="For TRAINPORT_DATASET_DIR.")
    ] = None,
    devices: Annotated[
        str | None, _own("--devices", metavar="N|all", help="With several, torchrun starts it.")
    ] = None,
    nodes: Annotated[int | None, _own("--nodes", metavar="N", help="On this many workers.")] = None,
    strategy: Annotated[
        str | None, _own("--strategy", metavar="NAME", help="`dp` is one process on all devices.")
    ] = None,
    name: Annotated[str | None, _own("--name", help="The job's name.")] = None,
    tags: Annotated[list[str] | None, _several("--tag", metavar="TAG", help="A tag.")] = None,
    max_attempts: Annotated[
        int | None, _own("--max-attempts", metavar="N", help="More than 1 outlasts a lost worker.")
    ] = None,
    watch: Watch = False,
    dry_run: Annotated[bool, flag("--dry-run", help="Check it; queue nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Run a script of the current folder as a job. Give Trainport's flags before SCRIPT."""
    if devices not in (None, "all") and not str(devices).isdecimal():
        raise Failure(f"--devices takes a number or `all`, not {devices!r}.")
    own = {
        "entrypoint": script,
        "args": arguments,
        "workdir": workdir,
        "inputs": _inputs(inputs or [], bundle),
        "keep": keep,
        "env": dict(map(_variable, env or [])),
        "requirements": pip,
    }
    count = int(devices) if devices and devices != "all" else devices
    parallel = _given({"devices": count, "nodes": nodes, "strategy": strategy})
    job = {"dataset": dataset, "parallel": parallel, "name": name, "tags": tags}
    spec = _given({"script": _given(own), "max_attempts": max_attempts} | job)
    _check_script(script, bundle.expanduser(), workdir or "")
    with transfer.sending("Packing", "Storing") as show:
        spec = client.with_bundle(spec, bundle, on_progress=show)
        spec = client.with_inputs(spec, on_progress=show)
    try:
        if dry_run:
            (print_json if as_json else views.print_dry_run)(client.dry_run(spec))
            return
        submitted = client.submit(spec)
    except TrainportError as refusal:
        if not refusal.errors:
            raise
        faults = (f"{_as_flag(error.field)}: {error.message}" for error in refusal.errors)
        raise Failure("\n".join(faults)) from refusal
    report_queued(client, submitted, watch, as_json)


run.context_settings = {"allow_interspersed_args": False}  # type: ignore[attr-defined]


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def _inputs(pairs: list[str], bundle: Path) -> dict[str, str]:
    inputs: dict[str, str] = {}
    for pair in pairs:
        place, has_source, source = pair.partition("=")
        if place in inputs:
            raise Failure(f"--input names {place!r} twice. Remove one of them.")
        if not place or (has_source and not source) or (is_local(place) and place[0] in "/~"):
            raise Failure(f"--input takes PATH=SOURCE, such as data=./corpus, not {pair!r}.")
        inputs[place] = source or str((bundle.expanduser() / place).absolute())
    return inputs


def _variable(pair: str) -> tuple[str, str]:
    name, has_value, value = pair.partition("=")
    if not has_value and name not in os.environ:
        raise Failure(f"--env {name}: It is not set here. Give it as {name}=VALUE.")
    return name, value if has_value else os.environ[name]


def _check_script(script: str, bundle: Path, workdir: str) -> None:
    if script in ("python", "python3", "torchrun"):
        raise Failure(f"Leave out `{script}`, as in `trainport run --devices 2 train.py --lr 0.1`.")
    homes = dict.fromkeys([bundle / workdir, bundle])
    if script.endswith(".py") and not any((home / script).is_file() for home in homes):
        where = " or ".join(str(home.absolute()) for home in homes)
        raise Failure(f"There is no {script} in {where}. Check SCRIPT, --bundle and --workdir.")


def _as_flag(field: str) -> str:
    for start, name in _FLAGS.items():
        if field == start or field.startswith(f"{start}."):
            return f"{name} {field[len(start) + 1 :]}" if name == "--input" else name
    own = field.removeprefix("script.").removeprefix("parallel.").partition(".")[0]
    return "--" + own.replace("_", "-")
