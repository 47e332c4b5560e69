"""Keeps one MLflow run equal to each job.

MLflow is the only record of what it has been sent: after any doubt a run is read back and compared.
It can forget no point, so a run that holds one that the job no longer has is replaced, unless the
job may yet come to the same point again.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar

from mlflow import MlflowClient
from mlflow.entities import LifecycleStage, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException, RestException
from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import Session

from trainport.curves import BY_EPOCH, Curves, Sample, Series, beyond, ends_of, is_within, up_to
from trainport.events import Event
from trainport.resources import AT_REST, ENDED, Epoch, Page, StepPoint
from trainport.settings import ServiceSettings
from trainport_service import events
from trainport_service.errors import Rejection
from trainport_service.jobs import steps, views
from trainport_service.mirror import fields
from trainport_service.mirror.messages import Failed, Mirrored, Order
from trainport_service.tables import JobRow

_PAGE = 5000
_CHARACTERS_AT_ONCE = 50_000  # They fit MLflow's 1 MB, even where JSON spells each in 12.
_REPLACED = "trainport.replaced"
_ALWAYS_OURS = {"loss", "val_loss", "lr", "grad_norm"}
_ADDRESS = re.compile(r" (?:object )?at 0x\w+")

Record = TypeVar("Record")
Entry = TypeVar("Entry", Metric, Param, RunTag)


class _ExperimentDeleted(Exception):
    pass


@dataclass
class _Followed:
    """An active job's run, as it is known to be."""

    curves: Curves
    run: Run
    parameters: dict[str, str]
    tags: dict[str, str]
    status: tuple[str, int | None]
    ends: dict[str, int] = field(default_factory=dict)
    is_ahead: bool = False
    """The job has gone back, and each point that it repeats must be compared."""


class Runs:
    def __init__(self, settings: ServiceSettings, reader: Engine) -> None:
        self._client = MlflowClient(settings.mlflow_url)
        self._experiment = settings.mlflow_experiment
        self._reader = reader
        self._followed: dict[str, _Followed] = {}
        self._replaced_in: dict[str, int] = {}
        """For active jobs, the attempt in which the run was last replaced."""

    def answer(self, order: Order) -> Mirrored | Failed:
        try:
            return self._mirror(order)
        except _ExperimentDeleted:
            cause = (
                f"The experiment {self._experiment!r} was deleted in MLflow. Restore it there, or "
                "give the service another --mlflow-experiment."
            )
            return Failed(cause=cause, is_of_job=False)
        except Rejection:  # It was deleted while it was read.
            return self.answer(order)
        except Exception as error:
            is_refusal = getattr(error, "error_code", None) == "INVALID_PARAMETER_VALUE"
            is_outage = isinstance(error, MlflowException | SQLAlchemyError) and not is_refusal
            cause = " ".join(_ADDRESS.sub("", f"{type(error).__name__}: {error}").split())
            return Failed(cause=ascii(cause[:600])[1:-1], is_of_job=not is_outage)

    def _mirror(self, order: Order) -> Mirrored:
        # It is put back only on success, so that any failure is followed by a comparison.
        followed = self._followed.pop(order.job_id, None)
        with Session(self._reader) as session:
            job = session.get(JobRow, order.job_id)
        if job and followed and job.status not in AT_REST and self._add_latest(job, followed):
            self._followed[job.id] = followed
            return Mirrored(
                experiment_id=followed.run.info.experiment_id, event_id=job.last_event_id
            )

        experiment_id = self._experiment_id()
        run = self._find(order, experiment_id)
        experiment_id = run.info.experiment_id if run else experiment_id
        if run and run.info.lifecycle_stage == LifecycleStage.DELETED:
            pass  # Someone does not want it there.
        elif job:
            followed = self._compare(job, run, experiment_id)
            if job.status not in AT_REST and not followed.is_ahead:
                self._followed[job.id] = followed
        elif run:
            self._close_orphan(run)
        if job is None or job.status in AT_REST:
            self._replaced_in.pop(order.job_id, None)
        return Mirrored(experiment_id=experiment_id, event_id=job.last_event_id if job else None)

    def _add_latest(self, job: JobRow, followed: _Followed) -> bool:
        """False if only a comparison will do."""
        if (latest := followed.curves.latest()) is None:
            return False
        try:
            self._send(job, followed, beyond(followed.ends, _with_keys(latest)))
        except RestException:  # The run may have been deleted.
            return False
        return True

    def _experiment_id(self) -> str:
        experiment = self._client.get_experiment_by_name(self._experiment)
        if experiment is None:
            return str(self._client.create_experiment(self._experiment))
        if experiment.lifecycle_stage == LifecycleStage.DELETED:
            raise _ExperimentDeleted
        return str(experiment.experiment_id)

    def _find(self, order: Order, experiment_id: str) -> Run | None:
        """By its tag, since the reply that named it may have been lost. It may be a deleted one."""
        # The two differ once the experiment has been renamed.
        places = list({experiment_id, order.experiment_id or experiment_id})
        is_of_job = f"tags.`{fields.JOB_ID}` = '{order.job_id}'"
        found = self._client.search_runs(places, is_of_job, ViewType.ALL)
        current = [run for run in found if _REPLACED not in run.data.tags]
        best = max(current, key=lambda run: (_is_active(run), len(run.data.params)), default=None)
        for run in found:
            if run is not best and _is_active(run):
                self._retire(run)
        return best

    def _compare(self, job: JobRow, run: Run | None, experiment_id: str) -> _Followed:
        records = _Records(self._reader, job.id)
        curves = Curves(records, job.created_at, is_script="script" in job.spec)
        wanted = _with_keys(curves.whole())
        held, has_doubles = self._held(run, wanted) if run else ({}, False)
        inherited = {}
        # Once in an attempt, and at its end, however often a script changes what it has told.
        may_replace = job.status in AT_REST or self._replaced_in.get(job.id) != job.attempt
        due = held if job.status in AT_REST else up_to(ends_of(wanted), held)
        if run and may_replace and (has_doubles or not is_within(due, wanted)):
            self._retire(run)
            inherited = run.data.tags
            run, held = None, {}
            self._replaced_in[job.id] = job.attempt
        if run is None:
            name = inherited.get("mlflow.runName") or job.spec["name"] or job.id
            first_tags = inherited | {fields.JOB_ID: job.id, "mlflow.user": job.owner}
            began = _milliseconds(job.started_at or job.created_at)
            run = self._client.create_run(experiment_id, began, first_tags, name)
        status = run.info.status, run.info.end_time
        followed = _Followed(curves, run, dict(run.data.params), dict(run.data.tags), status)
        followed.ends = ends_of(held)
        followed.is_ahead = may_replace and bool(beyond(ends_of(wanted), held))
        missing = {
            key: {step: sample for step, sample in samples.items() if step not in held.get(key, ())}
            for key, samples in wanted.items()
        }
        self._send(job, followed, missing)
        return followed

    def _held(self, run: Run, wanted: Series) -> tuple[Series, bool]:
        """And whether it has a step twice. What others have logged to the run is left out."""
        held: Series = {}
        has_doubles = False
        for key in run.data.metrics:
            if key in wanted or key in _ALWAYS_OURS or key.startswith(BY_EPOCH):
                history = self._client.get_metric_history(run.info.run_id, key)
                held[key] = {m.step: Sample(m.value, m.timestamp / 1000) for m in history}
                has_doubles |= len(held[key]) < len(history)
        return held, has_doubles

    def _send(self, job: JobRow, followed: _Followed, news: Series) -> None:
        """The status goes last, so that a run that has ended is complete."""
        run_id = followed.run.info.run_id
        news = news if job.status in ENDED else followed.curves.without_open_epoch(news)
        parameters, tags = fields.parameters(job), fields.tags(job)
        for key, value in parameters.items():
            if followed.parameters.get(key, value) != value:
                tags[fields.key_for(f"trainport.changed.{key}")] = value
        new = [
            Param(key, text) for key, text in parameters.items() if key not in followed.parameters
        ]
        for some in _batches(new):
            self._client.log_batch(run_id, params=some)
        metrics = [
            Metric(key, sample.value, round(sample.seconds * 1000), step)
            for key, samples in news.items()
            for step, sample in samples.items()
        ]
        for some_metrics in _batches(metrics):
            self._client.log_batch(run_id, some_metrics)
        for key in followed.tags.keys() - tags.keys():
            if key.startswith("trainport."):
                self._client.delete_tag(run_id, key)
        changed = [
            RunTag(key, text) for key, text in tags.items() if followed.tags.get(key) != text
        ]
        for some_tags in _batches(changed):
            self._client.log_batch(run_id, tags=some_tags)

        name = fields.STATUSES[job.status]
        ended = _milliseconds(job.finished_at) if job.finished_at else None
        if ended and (name, ended) != followed.status:
            self._client.set_terminated(run_id, name, ended)
        elif name != followed.status[0]:
            self._client.update_run(run_id, name)
        followed.parameters = parameters | followed.parameters
        followed.tags, followed.status = tags, (name, ended)
        for key, step in ends_of(news).items():
            followed.ends[key] = max(step, followed.ends.get(key, step))

    def _retire(self, run: Run) -> None:
        """The tag tells it from a run that someone else has deleted."""
        self._client.set_tag(run.info.run_id, _REPLACED, "true")
        self._client.set_terminated(run.info.run_id, "KILLED")
        self._client.delete_run(run.info.run_id)

    def _close_orphan(self, run: Run) -> None:
        """The run outlives its job, and must not seem to run for ever."""
        if run.info.status in ("RUNNING", "SCHEDULED"):
            self._client.set_tag(run.info.run_id, fields.STATUS, "deleted")
            self._client.set_terminated(run.info.run_id, "KILLED")
        self._client.set_tag(run.info.run_id, "trainport.deleted", "true")


class _Records:
    """Each page is a read of its own, so that none holds the database's log back for long."""

    def __init__(self, reader: Engine, job_id: str) -> None:
        self._reader, self._job_id = reader, job_id

    def steps(self, after: int | None) -> Iterator[StepPoint]:
        return self._pages(steps.read, steps.BEFORE_ALL if after is None else after, "step")

    def epochs(self, after: int) -> Iterator[Epoch]:
        return self._pages(views.epochs, after, "epoch")

    def events(self, after: int) -> Iterator[Event]:
        def read(session: Session, job_id: str, after: int, limit: int) -> Page[Event]:
            batch = events.read(session, job_id, after, limit)
            return Page(data=batch.events, has_more=batch.has_more)

        return self._pages(read, after, "id")

    def _pages(
        self, read: Callable[[Session, str, int, int], Page[Record]], after: int, cursor: str
    ) -> Iterator[Record]:
        while True:
            with Session(self._reader) as session:
                page = read(session, self._job_id, after, _PAGE)
            yield from page.data
            if not page.has_more:
                return
            after = getattr(page.data[-1], cursor)


def _batches(entries: list[Entry]) -> Iterator[list[Entry]]:
    """MLflow's client keeps to its server's limit on their number, but not to that on size."""
    batch: list[Entry] = []
    characters = 0
    for entry in entries:
        if characters > _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
        batch.append(entry)
        characters += len(entry.key) + len(str(entry.value))
    if batch:
        yield batch


def _with_keys(series: Series) -> Series:
    return {fields.key_for(name): samples for name, samples in series.items()}


def _is_active(run: Run) -> bool:
    return bool(run.info.lifecycle_stage == LifecycleStage.ACTIVE)


def _milliseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)
