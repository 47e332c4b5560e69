"""The commands that submit, list and steer jobs."""

from typing import Annotated

import typer

from trainport.cli import groups, transfer, views, watching
from trainport.cli.connected import connected
from trainport.cli.options import Bundle, JobId, JobOrGroupId, Json, Limit, Watch, flag
from trainport.cli.output import ExitCode, Failure, err, out, print_json, print_newest, say
from trainport.client import Client
from trainport.kinds import StrategyOrAuto
from trainport.resources import AT_REST, Job, JobStatus

NoWait = Annotated[bool, flag("--no-wait", help="Return at once, while the job is still stopping.")]


@connected
def submit(
    client: Client,
    spec: Annotated[
        str, typer.Argument(metavar="SPEC", help="A JSON or YAML file, or - for standard input.")
    ],
    watch: Watch = False,
    bundle: Bundle = None,
    dry_run: Annotated[
        bool, flag("--dry-run", help="Check the spec and show its defaults; queue nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Submit a job, and print its id."""
    # Here, so that the other commands start without YAML.
    from trainport.cli.code_files import with_code
    from trainport.cli.spec_file import read_spec

    document = read_spec(spec)
    values = with_code(document)
    if bundle or "script" in values:
        with transfer.sending("Packing", "Storing") as show:
            if bundle:
                values = client.with_bundle(values, bundle, start=document.folder, on_progress=show)
            values = client.with_inputs(values, document.folder, on_progress=show)
    with document.locating_refusals():
        if dry_run:
            with err.status("Checking"):
                checked = client.dry_run(values)
            print_json(checked) if as_json else views.print_dry_run(checked)
        else:
            report_queued(client, client.submit(values), watch, as_json)


@connected
def jobs(
    client: Client,
    status: Annotated[JobStatus | None, flag("--status", help="Only jobs in this state.")] = None,
    tag: Annotated[str | None, flag("--tag", help="Only jobs with this tag.")] = None,
    owner: Annotated[str | None, flag("--owner", help="Only this owner's jobs.")] = None,
    group: Annotated[
        str | None, flag("--group", metavar="ID", help="Only this comparison's or sweep's jobs.")
    ] = None,
    search: Annotated[
        str | None,
        flag("--search", "-q", metavar="TEXT", help="Only jobs with this in their name or id."),
    ] = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List jobs, newest first."""
    found = client.jobs(status=status, tag=tag, owner=owner, group_id=group, q=search)
    print_newest(found, limit, as_json, views.print_jobs, "No jobs.")


@connected
def status(client: Client, job_id: JobOrGroupId, as_json: Json = False) -> None:
    """Show how a job, a comparison or a sweep stands. Exits with 1 if it has failed."""
    if groups.is_group(job_id):
        groups.show(client, job_id, as_json)
    job = client.job(job_id)
    (print_json if as_json else views.print_job)(job)
    raise typer.Exit(ExitCode.FAILED if job.status == "failed" else ExitCode.OK)


@connected
def spec(client: Client, job_id: JobId) -> None:
    """Print a job's spec as it was submitted, to edit and submit again."""
    print_json(client.submitted_spec(job_id))


@connected
def watch(client: Client, job_id: JobOrGroupId, as_json: Json = False) -> None:
    """Show a job's losses, or a comparison or a sweep, until it ends. Ctrl-C leaves it running."""
    if groups.is_group(job_id):
        groups.follow(client, job_id, as_json)
    if as_json:
        with watching.detachable(client, job_id):
            for event in client.stream(job_id):
                print_json(event, indent=None)
            job = client.wait(job_id)
    else:
        job = watching.follow(client, client.job(job_id), out)
    raise typer.Exit(watching.exit_code(job))


@connected
def steps(
    client: Client,
    job_id: JobId,
    points: Annotated[
        int,
        flag("--points", min=0, metavar="N", help="Thin it to at most this many; 0 shows all."),
    ] = 50,
    after: Annotated[
        int | None, flag("--after", min=0, metavar="STEP", help="Only later steps.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a job's curve by step, thinned so that its spikes and validations stay."""
    curve = client.steps(job_id, after=after, points=points or None)
    if as_json:
        print_json(curve)
    elif curve:
        views.print_steps(curve)
    else:
        say(err, "No points.")


@connected
def cancel(
    client: Client, job_id: JobOrGroupId, no_wait: NoWait = False, as_json: Json = False
) -> None:
    """End a job, or all those of a comparison or a sweep. A job can be resumed."""
    if groups.is_group(job_id):
        groups.cancel(client, job_id, no_wait, as_json)
    else:
        _stop(client, client.cancel(job_id), no_wait, as_json)


@connected
def pause(client: Client, job_id: JobId, no_wait: NoWait = False, as_json: Json = False) -> None:
    """Checkpoint a job and free its devices."""
    _stop(client, client.pause(job_id), no_wait, as_json)


@connected
def resume(
    client: Client,
    job_id: JobId,
    epochs: Annotated[
        int | None, flag("--epochs", metavar="N", help="A higher total of epochs.")
    ] = None,
    strategy: Annotated[StrategyOrAuto | None, flag("--strategy", help="Another strategy.")] = None,
    devices: Annotated[
        str | None, flag("--devices", metavar="N|all", help="Another number of devices.")
    ] = None,
    micro_batch_size: Annotated[
        int | None, flag("--micro-batch-size", metavar="N", help="Another micro-batch size.")
    ] = None,
    max_steps: Annotated[
        int | None, flag("--max-steps", metavar="N", help="A higher total of steps.")
    ] = None,
    watch: Watch = False,
    as_json: Json = False,
) -> None:
    """Go on with a paused or ended job, from its checkpoint."""
    if devices not in (None, "all") and not str(devices).isdecimal():
        raise Failure(f"--devices takes a number or `all`, not {devices!r}.")
    changed = {"strategy": strategy, "devices": devices}
    parallel = {name: value for name, value in changed.items() if value} or None
    job = client.resume(
        job_id,
        epochs=epochs,
        parallel=parallel,
        micro_batch_size=micro_batch_size,
        max_steps=max_steps,
    )
    if job.status == "succeeded":
        say(err, _why_done(job))
    report_queued(client, job, watch, as_json)


def _why_done(job: Job) -> str:
    if "script" in job.spec:
        return "Its script has run to its end."
    if job.progress.step == job.spec.get("max_steps"):
        return f"It has done its {job.progress.step} steps. For more, give --max-steps."
    return f"It has done its {job.progress.epochs} epochs. For more, give --epochs."


def report_queued(client: Client, job: Job, watch: bool, as_json: bool) -> None:
    if not watch:
        print_json(job) if as_json else say(out, job.id)
        if job.status == "queued" and not as_json:
            say(err, views.with_reason(job.status, job.status_reason), "yellow")
        return
    console = err if as_json else out
    say(console, job.id, "bold")
    job = watching.follow(client, job, console)
    if as_json:
        print_json(job)
    raise typer.Exit(watching.exit_code(job))


def _stop(client: Client, job: Job, no_wait: bool, as_json: bool) -> None:
    if job.status not in AT_REST and not no_wait:
        with err.status("Waiting for the job to checkpoint and stop"):
            job = client.wait(job.id)
    if as_json:
        print_json(job)
    else:
        say(out, views.with_reason(f"{job.id} {job.status}", job.status_reason))
