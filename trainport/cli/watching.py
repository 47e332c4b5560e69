"""Following a job: its losses by epoch and by step, and in a terminal a progress bar."""

import math
import shlex
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Self

import typer
from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bar

from trainport.addresses import DEFAULT_URL
from trainport.cli import views
from trainport.cli.output import ExitCode, err, say
from trainport.client import Client
from trainport.errors import ServiceUnreachable, TrainportError
from trainport.events import Event, StatusEvent
from trainport.groups import Group
from trainport.resources import Epoch, Job, Progress, StepPoint

COLUMN_WIDTH = 8
QUEUE_POLL_SECONDS = 1
POINTS_PER_FETCH = 10_000
# Lines on steps grow rarer with the run's age, so that a long one does not flood a log.
STEP_LINE_SECONDS, STEP_LINE_SHARE_OF_AGE, LONGEST_SILENCE_SECONDS = 5, 0.1, 60


def follow(client: Client, job: Job, console: Console) -> Job:
    """Show the job from its first event until it is at rest, and return it as it is then."""
    with detachable(client, job.id):
        with _bar(console) as bar, _Display(client, job, bar) as display:
            for event in client.stream(job.id):
                display.show(event)
        job = client.wait(job.id)
    _print_outcome(client, job, console)
    return job


def exit_code(job: Job | Group) -> ExitCode:
    """Only success is 0, so that `trainport watch JOB && ...` goes on only with a result."""
    return {"succeeded": ExitCode.OK, "failed": ExitCode.FAILED}.get(job.status, ExitCode.STOPPED)


def command_for(client: Client, *words: str) -> str:
    where = [] if client.url == DEFAULT_URL else ["--url", client.url]
    return shlex.join(["trainport", *words, *where])


@contextmanager
def detachable(client: Client, job_id: str, kind: str = "job") -> Iterator[None]:
    """Ctrl-C leaves the job running, and says how to get back to it."""
    reattach = f"  Watch it:   {command_for(client, 'watch', job_id)}"
    try:
        yield
    except KeyboardInterrupt:
        cancel = f"  Cancel it:  {command_for(client, 'cancel', job_id)}"
        say(err, f"\nDetached. The {kind} goes on.\n{reattach}\n{cancel}")
        raise typer.Exit(ExitCode.INTERRUPTED) from None
    except ServiceUnreachable:
        say(err, f"Lost sight of the {kind}. Once the service is back:\n{reattach}")
        raise


def _bar(console: Console) -> Bar:
    return Bar(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=30),
        TaskProgressColumn(),
        TextColumn("{task.fields[eta]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=err.is_terminal,
        disable=not console.is_interactive,
    )


class _Validations:
    """Those inside epochs make no event, so they are read from the curve as the events pass."""

    def __init__(self, client: Client, job: Job) -> None:
        self._client, self._job = client, job
        self._ahead: deque[StepPoint] = deque()
        self._passed = -1

    def take(self, has_passed: Callable[[StepPoint], bool]) -> list[StepPoint]:
        spec = self._job.spec
        if (spec.get("validate_every_steps") or "script" in spec) and not self._ahead:
            after = self._passed if self._passed >= 0 else None
            with suppress(ServiceUnreachable):  # The stream will wait for the service.
                self._ahead += self._client.steps(
                    self._job.id, after=after, points=POINTS_PER_FETCH
                )
        points = []
        while self._ahead and has_passed(self._ahead[0]):
            points.append(self._ahead.popleft())
            # A script may yet add a validation to its latest point.
            self._passed = points[-1].step - (points[-1].val_loss is None)
        return [point for point in points if point.val_loss is not None]

    def rewind(self, step: int) -> None:
        self._ahead.clear()
        self._passed = min(self._passed, step)


class _Display:
    def __init__(self, client: Client, job: Job, bar: Bar) -> None:
        self._client, self._job, self._bar = client, job, bar
        self._task = bar.add_task(job.status, total=None, eta="")
        self._headers: list[str] = []
        self._status = job.status
        self._last_reason: str | None = None
        self._closed = threading.Event()
        self._validations = _Validations(client, job)
        self._checkpoint_step = 0
        self._loss_shown_at: datetime | None = None
        self._is_script = "script" in job.spec
        self._step = 0
        self._unshown: str | None = None
        self._maybe_of_epoch: list[StepPoint] = []
        """A script's newest validation waits, since its epoch's row may follow and show it."""
        self._last_row: Epoch | None = None

    def __enter__(self) -> Self:
        threading.Thread(target=self._show_queue_reasons, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def show(self, event: Event) -> None:
        match event.type:
            case "status":
                self._show_status(event)
            case "epoch":
                self._show_epoch(event.data)
                self._loss_shown_at, self._unshown = event.created_at, None
            case "progress":
                self._show_progress(event.data, event.created_at)
            case "checkpoint":
                self._checkpoint_step = event.data.step
            case "warning":
                self._say(f"warning: {event.data.message}", "yellow")

    def _show_queue_reasons(self) -> None:
        """What a job waits for changes with the rest of the queue, and makes no event."""
        while not self._closed.wait(QUEUE_POLL_SECONDS):
            if self._status != "queued":
                continue
            with suppress(TrainportError, RuntimeError):  # The latter: the client was just closed.
                job = self._client.job(self._job.id)
                if job.status == "queued" and job.status_reason not in (None, self._last_reason):
                    self._say_status("queued", job.status_reason)

    def _show_status(self, event: StatusEvent) -> None:
        self._status = event.data.status
        self._show_validations(self._maybe_of_epoch)
        self._maybe_of_epoch = []
        if self._unshown:  # A script without epochs has no other line for its last loss.
            self._say(self._unshown, "dim")
            self._unshown = None
        self._bar.update(self._task, description=self._status, eta="")
        if self._status == "queued" and event.data.status_reason:
            self._say_status("queued", event.data.status_reason)
        elif self._status == "running":
            if not self._is_script:  # Whose checkpoints are numbered, whatever its step.
                self._validations.rewind(self._checkpoint_step)
            with suppress(ServiceUnreachable):  # The stream will wait for the service.
                self._job = self._client.job(self._job.id)
            for attempt in self._job.attempts:
                if attempt.number == event.attempt:
                    self._say_status("running", views.describe_placement(attempt.placement))

    def _say_status(self, status: str, reason: str | None) -> None:
        self._last_reason = reason
        self._say(views.with_reason(status, reason), views.STATUS_STYLES[status])

    def _show_epoch(self, epoch: Epoch) -> None:
        inside = self._maybe_of_epoch + self._validations.take(lambda p: p.epoch <= epoch.epoch)
        if inside and self._is_in_row(inside[-1], epoch):
            inside.pop()
        self._show_validations(inside)
        self._maybe_of_epoch, self._last_row = [], epoch
        is_validated = epoch.val_samples or epoch.val_loss is not None
        losses = {"loss": epoch.loss} | ({"val_loss": epoch.val_loss} if is_validated else {})
        speeds = {"samples/s": epoch.samples_per_second, "tokens/s": epoch.tokens_per_second}
        cells = {
            "epoch": str(epoch.epoch),
            **{name: views.number(value) for name, value in (losses | epoch.metrics).items()},
            **{name: f"{speed:,.0f}" for name, speed in speeds.items() if speed is not None},
            "time": views.duration(epoch.seconds),
        }
        if not (self._headers or self._job.progress.epochs):  # Its worker may have told by now.
            with suppress(ServiceUnreachable):
                self._job = self._client.job(self._job.id)
        if list(cells) != self._headers:
            self._headers = list(cells)
            self._say(self._row(self._headers), "bold")
        self._say(self._row(list(cells.values())))
        if not self._job.progress.epochs:
            self._bar.update(self._task, description=f"epoch {epoch.epoch}")
            return
        epochs = max(self._job.progress.epochs, epoch.epoch)
        left = (epochs - epoch.epoch) * epoch.seconds
        self._move_bar(f"epoch {epoch.epoch}/{epochs}", epoch.epoch / epochs, left)

    def _show_progress(self, progress: Progress, moment: datetime) -> None:
        if self._is_script and progress.step < self._step:
            self._validations.rewind(progress.step - 1)
        self._step = progress.step
        passed = self._maybe_of_epoch + self._validations.take(lambda p: p.step <= progress.step)
        self._maybe_of_epoch = []
        if self._is_script and passed and passed[-1].epoch and passed[-1].step == progress.step:
            self._maybe_of_epoch = [passed.pop()]
        self._show_validations(passed)
        step = _out_of("step", progress.step, progress.steps)
        parts = [_out_of("epoch", progress.epoch, progress.epochs)] if progress.epoch else []
        if progress.loss is not None:
            line = f"{step}: loss {views.number(progress.loss)}"
            if progress.tokens_per_second:
                line += f", {progress.tokens_per_second:,.0f} tokens/s"
            parts.append(line)
            if self._is_line_due(moment):
                self._loss_shown_at, self._unshown = moment, None
                self._say(line, "dim")
            elif self._is_script and not progress.epoch:
                self._unshown = line
        description = ", ".join(parts) or step
        if progress.steps:
            self._move_bar(description, progress.step / progress.steps, progress.eta_seconds)
        else:
            self._bar.update(self._task, description=description)

    def _is_line_due(self, moment: datetime) -> bool:
        """By the service's clock, so that watching later shows the same."""
        if self._loss_shown_at is None:
            return True
        age = (moment - (self._job.started_at or moment)).total_seconds()
        silence = min(max(STEP_LINE_SECONDS, age * STEP_LINE_SHARE_OF_AGE), LONGEST_SILENCE_SECONDS)
        return (moment - self._loss_shown_at).total_seconds() >= silence

    def _show_validations(self, points: list[StepPoint]) -> None:
        row = self._last_row
        for point in points:
            if not (row and row.epoch == point.epoch and self._is_in_row(point, row)):
                self._say(f"step {point.step}: {views.describe_scores(point)}")

    def _is_in_row(self, point: StepPoint, row: Epoch) -> bool:
        """A script may print fewer digits than its event files hold."""
        if point.val_loss is None or row.val_loss is None:
            return False
        return math.isclose(point.val_loss, row.val_loss, rel_tol=5e-4 if self._is_script else 0)

    def _move_bar(self, description: str, done: float, seconds_left: float | None) -> None:
        eta = "" if seconds_left is None else f"{views.duration(seconds_left)} left"
        self._bar.update(self._task, description=description, total=1, completed=done, eta=eta)

    def _row(self, cells: list[str]) -> str:
        widths = [len("epoch"), *(max(COLUMN_WIDTH, len(name)) for name in self._headers[1:])]
        return "  ".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))

    def _say(self, text: str, style: str = "") -> None:
        say(self._bar.console, text, style)


def _out_of(unit: str, done: int, total: int | None) -> str:
    return f"{unit} {done}/{total}" if total else f"{unit} {done}"


def _print_outcome(client: Client, job: Job, console: Console) -> None:
    style = views.STATUS_STYLES[job.status]
    if job.error:
        views.print_traceback(job)
        say(err, f"{job.id} {job.status}: {views.describe_error(job.error)}", style)
        return
    runs = [run.finished_at - run.started_at for run in job.attempts if run.finished_at]
    is_whole = runs and len(runs) == job.attempt  # A job shows only its latest attempts.
    took = f" after {views.duration(sum(run.total_seconds() for run in runs))}" if is_whole else ""
    say(console, views.with_reason(f"{job.id} {job.status}{took}", job.status_reason), style)
    if best := views.describe_best(job):
        say(console, f"Best: {best}")
    if job.status == "succeeded":
        results = "any outputs" if "script" in job.spec else "the weights"
        say(console, f"Get {results}: {command_for(client, 'download', job.id)}", "dim")
    elif job.status == "paused":
        say(console, f"Go on with it: {command_for(client, 'resume', job.id)}", "dim")
