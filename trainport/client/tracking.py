"""The call that writes jobs' curves as TensorBoard's event files."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from trainport import event_files
from trainport.client.base import StrPath, job_path
from trainport.client.groups import GroupCalls
from trainport.client.jobs import JobCalls
from trainport.curves import Curves, Sample, Series, beyond, ends_of, is_within
from trainport.errors import ServiceUnreachable, TrainportError
from trainport.events import Event
from trainport.extras import is_installed
from trainport.resources import AT_REST, Epoch, Job, Page, StepPoint

FOLLOW_SECONDS = 1
_OWN_FILE = f"events.out.{event_files.NAME_PART}.{{}}.trainport"


class TrackingCalls(JobCalls, GroupCalls):
    def tensorboard(
        self, job_ids: str | Iterable[str], logdir: StrPath, *, follow: bool = False
    ) -> dict[str, Path]:
        """Write each job's curves to a folder of its own in `logdir`, and return those by job.

        A comparison's or a sweep's id stands for its jobs. What a folder has already is not written
        again. With `follow`, it goes on until all have ended, paused or been deleted.
        """
        if not is_installed("tensorboard"):
            raise TrainportError("extra_missing", f"This needs an extra: {event_files.INSTALL}")
        runs: dict[str, _Run] = {}

        def write(given: str) -> bool:
            jobs, goes_on = self._jobs_of(given)
            for job in jobs:
                if job.id not in runs:
                    runs[job.id] = _Run(_Records(self, job.id), job, Path(logdir))
                runs[job.id].update(job)
            return goes_on

        active = list(filter(write, [job_ids] if isinstance(job_ids, str) else job_ids))
        answered = time.monotonic()
        while follow and active:
            time.sleep(FOLLOW_SECONDS)
            for given in list(active):
                try:
                    if not write(given):
                        active.remove(given)
                    answered = time.monotonic()
                except ServiceUnreachable:
                    if time.monotonic() - answered > self._reconnect_seconds:
                        raise
                except TrainportError as error:
                    if error.status != 404:
                        raise
                    active.remove(given)
        return {job_id: run.folder for job_id, run in runs.items()}

    def _jobs_of(self, given: str) -> tuple[list[Job], bool]:
        """And whether more is to come."""
        if not given.startswith(("cmp_", "swp_")):
            job = self.job(given)
            return [job], job.status not in AT_REST
        group = self.sweep(given) if given.startswith("swp_") else self.comparison(given)
        return list(self.jobs(group_id=given))[::-1], group.status not in AT_REST


class _Records:
    def __init__(self, client: JobCalls, job_id: str) -> None:
        self._client, self._job_id = client, job_id

    def steps(self, after: int | None) -> list[StepPoint]:
        return self._client.steps(self._job_id, after=after)

    def epochs(self, after: int) -> Iterable[Epoch]:
        path = job_path(self._job_id, "metrics")
        return self._client._pages(path, Page[Epoch], "epoch", after=after)

    def events(self, after: int) -> list[Event]:
        return self._client.events(self._job_id, after=after)


class _Run:
    """One job's folder. Its newest file holds all; files that others wrote there are left alone."""

    def __init__(self, records: _Records, job: Job, logdir: Path) -> None:
        name = re.sub(r"[^\w.]+", "-", job.name or "")[:40].strip("-.")
        self.folder = logdir / "-".join(filter(None, [job.id, name]))
        self._curves = Curves(records, job.created_at, is_script="script" in job.spec)
        self._ends: dict[str, int] = {}
        self._written: tuple[Path, int] | None = None
        self._at_rest: Job | None = None

    def update(self, job: Job) -> None:
        if job == self._at_rest:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".trainport.lock"):
            written, self._written = self._written, None
            files = sorted(self.folder.glob(_OWN_FILE.format("[0-9]" * 10)))
            is_as_left = bool(files) and written == (files[-1], files[-1].stat().st_size)
            series = self._curves.latest() if is_as_left and job.status not in AT_REST else None
            if series is None:
                series = self._curves.whole()
                ends = _ends_if_true(files[-1], series) if files else None
                if ends is None:
                    files = [self._begin_anew(files)]
                self._ends = ends or {}
            news = beyond(self._ends, series)
            with files[-1].open("ab") as file:
                event_files.write(file, _scalars(news))
                self._written = files[-1], file.tell()
            self._ends |= ends_of(news)
        self._at_rest = job if job.status in AT_REST else None

    def _begin_anew(self, files: list[Path]) -> Path:
        """The last file is emptied and stays, or a TensorBoard that reads it would not move on."""
        for path in files[:-1]:
            path.unlink()
        number = int(time.time())
        if files:
            os.truncate(files[-1], 0)
            number = max(number, int(files[-1].name.split(".")[-2]) + 1)
        path = self.folder / _OWN_FILE.format(number)
        with path.open("wb") as file:
            event_files.write_start(file)
        return path


def _ends_if_true(path: Path, series: Series) -> dict[str, int] | None:
    """Where the file's series end, if it is whole and lacks only what follows those ends."""
    held: Series = defaultdict(dict)
    offset = 0
    try:
        for scalars, offset in event_files.read(path):  # noqa: B007
            for tag, step, value, seconds in scalars:
                held[tag][step] = Sample(value, seconds)
    except ValueError:
        return None
    ends = ends_of(held)
    counts = (sum(map(len, each.values())) for each in (series, held, beyond(ends, series)))
    has_gaps = next(counts) != sum(counts)
    is_true = 0 < offset == path.stat().st_size and not has_gaps and is_within(held, series)
    return ends if is_true else None


def _scalars(series: Series) -> Iterable[event_files.Scalar]:
    for name, samples in series.items():
        for step, sample in samples.items():
            yield event_files.Scalar(name, step, *sample)
