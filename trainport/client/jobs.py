"""The calls that submit, follow and steer jobs."""

import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, get_args

from pydantic import BaseModel, RootModel, field_validator

from trainport.client.base import HELD_SECONDS, Calls, Piece, job_path, with_body, with_key
from trainport.client.connection import Interruption, Outage, persist
from trainport.client.streams import read_lines, read_messages
from trainport.events import Event
from trainport.job_order import JobOrder
from trainport.resources import AT_REST, DryRun, Epoch, Job, JobStatus, Page, StepPoint
from trainport.script_spec import ScriptJobSpec
from trainport.spec import JobSpec, ParallelSpec

JOBS_PAGE_SIZE = 100
CHECK_SECONDS = 900

_EVENT_TYPES = {kind.model_fields["type"].default for kind in get_args(get_args(Event)[0])}


class _FutureEvent(BaseModel):
    """An event from a later version of the service."""

    id: int
    type: str

    @field_validator("type")
    @classmethod
    def _refuse_known_type(cls, name: str) -> str:
        if name in _EVENT_TYPES:  # Skipping one of these that cannot be read would hide a gap.
            raise ValueError(f"a malformed {name} event")
        return name


class _AnyEvent(RootModel[Event | _FutureEvent]):
    @property
    def id(self) -> int:
        return self.root.id


class JobCalls(Calls):
    def submit(
        self,
        spec: JobSpec | ScriptJobSpec | Mapping[str, Any],
        *,
        idempotency_key: str | None = None,
    ) -> Job:
        """Queue a job, once however often the request is repeated.

        Give your own `idempotency_key` to extend that to repeated calls.
        """
        return self._call("POST", "/v1/jobs", Job, **with_key(with_body(spec), idempotency_key))

    def dry_run(self, spec: JobSpec | ScriptJobSpec | Mapping[str, Any]) -> DryRun:
        """Check a spec and any code in it, and fill in its defaults, queuing nothing."""
        request = with_body(spec) | {"params": {"dry_run": True}, "held_seconds": CHECK_SECONDS}
        return self._call("POST", "/v1/jobs", DryRun, **request)

    def job(self, job_id: str) -> Job:
        return self._call("GET", job_path(job_id), Job)

    def jobs(
        self,
        *,
        status: JobStatus | None = None,
        owner: str | None = None,
        tag: str | None = None,
        group_id: str | None = None,
        ended: bool | None = None,
        q: str | None = None,
        sort: JobOrder | None = None,
    ) -> Iterator[Job]:
        """The jobs, by default newest first, fetched as they are consumed.

        `q` is a part of a name or an id, in any letter case.
        """
        filters = {"status": status, "owner": owner, "tag": tag, "group_id": group_id}
        asked = filters | {"ended": ended, "q": q, "sort": sort}
        return self._pages("/v1/jobs", Page[Job], "id", limit=JOBS_PAGE_SIZE, **asked)

    def submitted_spec(self, job_id: str) -> dict[str, Any]:
        """The spec as it was submitted, with no default filled in, to edit and submit again."""
        return self._call("GET", job_path(job_id, "spec"), RootModel[dict[str, Any]]).root

    def wait(self, job_id: str, *, timeout: float | None = None) -> Job:
        """The job, once it has ended or paused. Raises `TimeoutError` after `timeout` seconds."""
        return self._wait(job_path(job_id), Job, timeout)

    def metrics(self, job_id: str) -> list[Epoch]:
        """Each finished epoch once, in order."""
        return list(self._pages(job_path(job_id, "metrics"), Page[Epoch], "epoch"))

    def steps(
        self, job_id: str, *, after: int | None = None, points: int | None = None
    ) -> list[StepPoint]:
        """The curve, or its part beyond step `after`: whole, or `points` that keep its spikes."""
        thinning = {} if points is None else {"points": points, "limit": None}
        path = job_path(job_id, "steps")
        return list(self._pages(path, Page[StepPoint], "step", after=after, **thinning))

    def events(self, job_id: str, *, after: int = 0) -> list[Event]:
        """The events so far whose id is above `after`."""
        events = self._pages(job_path(job_id, "events"), Page[_AnyEvent], "id", after=after)
        return [event.root for event in events if not isinstance(event.root, _FutureEvent)]

    def stream(self, job_id: str, *, after: int = 0) -> Iterator[Event]:
        """Each event above `after` once, in order, as it happens, until the job ends or pauses."""

        def read(live: bool, on_contact: Callable[[], None]) -> Iterator[Event]:
            nonlocal after
            if not live:
                yield from self.events(job_id, after=after)
                return
            headers = {"Last-Event-ID": str(after), "Accept": "text/event-stream"}
            chunks = self._chunks(job_path(job_id, "stream"), on_contact, headers=headers)
            for message in read_messages(chunks):
                event = self._connection.parse(_AnyEvent, message).root
                after = event.id
                if not isinstance(event, _FutureEvent):
                    yield event

        return self._follow(job_id, read)

    def logs(self, job_id: str, *, rank: int | None = None, tail: int | None = None) -> str:
        """What the ranks, or one of them, have printed so far; with `tail`, the last lines."""

        def attempt() -> bytes:
            params = {"rank": rank, "tail": tail}
            with self._connection.open("GET", job_path(job_id, "logs"), params=params) as reply:
                return reply.read()

        return persist(attempt, self._retry_seconds).decode(errors="replace")

    def follow_logs(
        self, job_id: str, *, rank: int | None = None, tail: int | None = None
    ) -> Iterator[str]:
        """The same text line by line, as it is printed, until the job ends or pauses."""
        # A log only grows, so every connection reads it from the start and skips what was seen.
        seen = 0 if tail is None else max(0, self.logs(job_id, rank=rank).count("\n") - tail)

        def read(live: bool, on_contact: Callable[[], None]) -> Iterator[str]:
            nonlocal seen
            params = {"rank": rank, "follow": live}
            chunks = self._chunks(job_path(job_id, "logs"), on_contact, params=params)
            for line in islice(read_lines(chunks), seen, None):
                seen += 1
                yield line.decode(errors="replace") + "\n"

        return self._follow(job_id, read)

    def cancel(self, job_id: str) -> Job:
        """Ask for the job to end. One that is running takes a moment; see `wait`."""
        return self._call("POST", job_path(job_id, "cancel"), Job)

    def pause(self, job_id: str) -> Job:
        """Ask for the job to checkpoint and free its devices. That takes a moment; see `wait`."""
        return self._call("POST", job_path(job_id, "pause"), Job)

    def resume(
        self,
        job_id: str,
        *,
        epochs: int | None = None,
        parallel: ParallelSpec | Mapping[str, Any] | str | None = None,
        micro_batch_size: int | None = None,
        max_steps: int | None = None,
    ) -> Job:
        """Queue a paused or ended job again, with more `epochs`, `max_steps` or other devices."""
        changes = {"epochs": epochs, "parallel": parallel, "micro_batch_size": micro_batch_size}
        if max_steps is not None:  # An older service refuses the field, even as null.
            changes["max_steps"] = max_steps
        return self._call("POST", job_path(job_id, "resume"), Job, **with_body(changes))

    def delete(self, job_id: str) -> None:
        """Remove an ended job, with its files."""
        self._delete(job_path(job_id))

    def _chunks(self, path: str, on_contact: Callable[[], None], **options: Any) -> Iterator[bytes]:
        with self._connection.open("GET", path, held_seconds=HELD_SECONDS, **options) as reply:
            on_contact()
            yield from reply.iter_bytes()

    def _follow(
        self, job_id: str, read: Callable[[bool, Callable[[], None]], Iterator[Piece]]
    ) -> Iterator[Piece]:
        """Call `read`, which carries on where it left off, until the job has come to rest."""
        outage = Outage(self._reconnect_seconds)
        while True:
            try:
                yield from read(True, outage.end)
                # A service that shuts down also closes its streams, so ask the job itself.
                if self._connection.read("GET", job_path(job_id), Job).status in AT_REST:
                    yield from read(False, outage.end)
                    return
                time.sleep(0.1)
            except Interruption as interruption:
                outage.endure(interruption)
