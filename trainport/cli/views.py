"""How jobs and their parts are put into words."""

from datetime import UTC, datetime

from rich.text import Text

from trainport.cli.output import err, out, print_json, print_numbers, print_table, say
from trainport.language import Preview
from trainport.memory import in_words
from trainport.resources import DryRun, Epoch, Job, JobError, Memory, Placement, StepPoint

STATUS_STYLES = {
    "queued": "yellow",
    "running": "cyan",
    "paused": "magenta",
    "succeeded": "green",
    "failed": "red",
    "cancelled": "dim",
}
LOSSES_SHOWN = 10


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if 1e3 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e3 else f"{value:.2e}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes}m"
    return f"{minutes}m {whole_seconds}s" if minutes else f"{whole_seconds}s"


def ago(moment: datetime) -> str:
    elapsed = max(0, (datetime.now(UTC) - moment).total_seconds())
    return f"{duration(elapsed).split()[0]} ago"


def status_text(job: Job) -> Text:
    place = f" #{job.queue_position}" if job.queue_position else ""
    return Text(job.status + place, STATUS_STYLES[job.status])


def with_reason(status: str, reason: str | None) -> str:
    return f"{status}: {reason}" if reason else status


def describe_placement(placement: Placement) -> str:
    backend = f" ({placement.backend})" if placement.backend else ""
    workers = (f"{worker.name} [{', '.join(worker.devices)}]" for worker in placement.workers)
    return f"{placement.strategy_in_spec}{backend} on {' and '.join(workers)}"


def describe_scores(record: Epoch | StepPoint) -> str:
    measures = {"val_loss": record.val_loss} | record.metrics
    return ", ".join(f"{name} {number(value)}" for name, value in measures.items())


def describe_best(job: Job) -> str | None:
    if point := job.best_step:
        epoch = f"epoch {point.epoch}, " if point.epoch else ""
        return f"{epoch}step {point.step}, {describe_scores(point)}"
    return f"epoch {job.best.epoch}, {describe_scores(job.best)}" if job.best else None


def describe_error(error: JobError) -> str:
    rank = "" if error.rank is None else f" on rank {error.rank}"
    return f"{error.code}{rank}: {error.message}"


def print_jobs(jobs: list[Job]) -> None:
    rows = [
        (
            job.id,
            status_text(job),
            f"step {job.progress.step}"
            if job.progress.step and not job.progress.epoch
            else f"{job.progress.epoch}/{job.progress.epochs or '?'}",
            number(job.losses[-1].loss if job.losses else job.progress.loss),
            ago(job.created_at),
            job.name or _workload(job),
        )
        for job in jobs
    ]
    print_table(["ID", "STATUS", "EPOCH", "LOSS", "CREATED", "NAME"], rows, wrap=["NAME"])


def print_job(job: Job) -> None:
    say(out, with_reason(f"{job.id} {job.status}", job.status_reason), STATUS_STYLES[job.status])
    print_table(["", " "], _facts(job), wrap=[" "])
    if job.losses:
        out.print()
        rows = [(str(e.epoch), number(e.loss), number(e.val_loss)) for e in job.losses]
        print_table(["epoch", "loss", "val_loss"], rows[-LOSSES_SHOWN:])
    print_traceback(job)


def print_steps(curve: list[StepPoint]) -> None:
    names = ["loss", "lr", "grad_norm", "val_loss"]
    metrics = list(dict.fromkeys(name for point in curve for name in point.metrics))

    def row(point: StepPoint) -> list[str]:
        values = [*(getattr(point, name) for name in names), *map(point.metrics.get, metrics)]
        return [str(point.step), str(point.epoch), *map(number, values)]

    print_numbers(["step", "epoch", *names, *metrics], map(row, curve))


def print_dry_run(checked: DryRun) -> None:
    """Only the spec goes to standard output, so that it can be saved and submitted."""
    print_json(checked.spec)
    if check := checked.check:
        counts = f"{check.parameters:,} parameters, {check.trainable_parameters:,} trainable"
        given, made = (", ".join(map(str, s)) for s in (check.input_shapes, check.output_shapes))
        say(err, f"Checked on one batch: {counts}; takes {given} and gives {made}.", "green")
    if checked.preview:
        _print_preview(checked.preview)
    if checked.memory:
        _print_memory(checked.memory)
    if checked.status_reason and not (checked.memory and checked.memory.fits is False):
        say(err, f"It would wait: {checked.status_reason}", "yellow")
    for warning in checked.warnings:
        say(err, f"warning: {warning.message}", "yellow")


def print_traceback(job: Job) -> None:
    if job.error and job.error.traceback:
        say(err, job.error.traceback.rstrip())


def _print_memory(memory: Memory) -> None:
    parts = memory.model_dump(include={"weights", "gradients", "optimizer", "activations"})
    sizes = (f"{name} {'unknown' if n is None else in_words(n)}" for name, n in parts.items())
    recomputes = " and activation_checkpointing" * memory.activation_checkpointing
    room = f" of {in_words(memory.device_bytes)}" if memory.device_bytes else ""
    say(
        err,
        f"Memory: about {in_words(memory.bytes_per_device)}{room} on each device "
        f"({', '.join(sizes)}), for {memory.strategy} on {memory.devices} with micro_batch_size "
        f"{memory.micro_batch_size}{recomputes}.",
        "green" if memory.fits else "yellow",
    )
    if memory.fits is False:
        say(err, "It does not fit. Any one of these would help:", "yellow")
    for advice in memory.advice:
        say(err, f"  {advice}", "yellow")


def _print_preview(preview: Preview) -> None:
    """A span is one line with its mark in the margin, where no text of a row can imitate it."""
    for index, spans in enumerate(preview.rows, 1):
        say(err, f"Sequence {index}, as the model sees it:", "bold")
        for span in spans:
            mark, style = ("scored", "green") if span.scored else ("", "dim")
            text = span.text.replace("\n", "\\n")
            say(err, f"{mark:>8} | {text}", style)
    say(
        err,
        f"{preview.tokens:,} tokens, of which {preview.scored_tokens:,} are scored. The longest "
        f"row has {preview.longest:,}. Rows over the max_length of {preview.max_length:,}: "
        f"{preview.too_long:,}.",
    )


def _workload(job: Job) -> str:
    model, dataset = (job.spec.get(part) or {} for part in ("model", "dataset"))
    what = "a script" if job.spec.get("script") else model.get("class") or model.get("name", "?")
    data = dataset.get("class") or dataset.get("name") or dataset.get("id")
    return f"{what} on {data}" if data else what


def _facts(job: Job) -> list[tuple[str, str]]:
    progress, checkpoint = job.progress, job.checkpoint
    is_script = "script" in job.spec
    position = f"epoch {progress.epoch}" + (f" of {progress.epochs}" if progress.epochs else "")
    if is_script and progress.step and not progress.epoch:
        position = f"step {progress.step}"
    elif progress.step or not is_script:
        position += f", step {progress.step}"
    unit = "version" if is_script else "step"
    if job.status == "running" and progress.loss is not None:
        position += f", loss {number(progress.loss)}"
    if job.status == "running" and progress.eta_seconds is not None:
        position += f", {duration(progress.eta_seconds)} left"
    facts = [
        ("name", job.name),
        ("tags", ", ".join(job.spec.get("tags", []))),
        ("trains", _workload(job)),
        ("created", f"{job.created_at:%Y-%m-%d %H:%M:%S %Z}, by {job.owner}"),
        ("queue", f"#{job.queue_position} of its owner's jobs" if job.queue_position else None),
        ("progress", position),
        *(
            (
                f"attempt {attempt.number}",
                with_reason(describe_placement(attempt.placement), attempt.end_reason),
            )
            for attempt in job.attempts
        ),
        (
            "checkpoint",
            f"epoch {checkpoint.epoch}, {unit} {checkpoint.step}" if checkpoint else None,
        ),
        ("best", describe_best(job)),
        *(("warning", warning.message) for warning in job.warnings),
        ("error", describe_error(job.error) if job.error else None),
    ]
    return [
        ("" if index else label, line)
        for label, fact in facts
        for index, line in enumerate(fact.split("\n") if fact else ())
    ]
