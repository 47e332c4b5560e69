"""The Python client: a method for each thing that the HTTP API does."""

import json
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar, get_args
from urllib.parse import quote

from pydantic import BaseModel, RootModel, field_validator
from pydantic_core import to_jsonable_python

from trainport.connection import Connection, Interruption, Model, Outage, persist
from trainport.errors import TrainportError
from trainport.files import atomic, sha256_of
from trainport.refusal import suggest
from trainport.resources import (
    AT_REST,
    Artifact,
    DryRun,
    Epoch,
    Event,
    Health,
    Job,
    JobStatus,
    ModelInfo,
    Page,
    Worker,
)
from trainport.settings import DEFAULT_URL
from trainport.spec import JobSpec, ParallelSpec
from trainport.streams import read_lines, read_messages

PAGE_SIZE = 1000
JOBS_PAGE_SIZE = 100
HELD_SECONDS = 30

Piece = TypeVar("Piece")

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


class Client:
    """A connection to a Trainport service, at `url`, else `TRAINPORT_URL`, else the default.

    A reply may take `timeout` seconds. A call that fails on the way is tried again for
    `retry_seconds`; `wait`, `stream` and `follow_logs` outlast an absence of `reconnect_seconds`.
    An address at which nothing has ever answered fails at once.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        timeout: float = 30,
        retry_seconds: float = 15,
        reconnect_seconds: float = 900,
    ) -> None:
        address = url or os.environ.get("TRAINPORT_URL") or DEFAULT_URL
        self._connection = Connection(address, timeout)
        self._retry_seconds = retry_seconds
        self._reconnect_seconds = reconnect_seconds

    @property
    def url(self) -> str:
        return self._connection.url

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self, spec: JobSpec | Mapping[str, Any], *, idempotency_key: str | None = None
    ) -> Job:
        """Queue a job, once however often the request is repeated.

        Give your own `idempotency_key` to extend that to repeated calls.
        """
        request = _with_body(spec)
        request["headers"]["Idempotency-Key"] = (idempotency_key or uuid.uuid4().hex).encode()
        return self._call("POST", "/v1/jobs", Job, **request)

    def dry_run(self, spec: JobSpec | Mapping[str, Any]) -> DryRun:
        """Check a spec and fill in its defaults, queuing nothing."""
        return self._call("POST", "/v1/jobs", DryRun, params={"dry_run": True}, **_with_body(spec))

    def job(self, job_id: str) -> Job:
        return self._call("GET", _job_path(job_id), Job)

    def jobs(
        self, *, status: JobStatus | None = None, owner: str | None = None, tag: str | None = None
    ) -> Iterator[Job]:
        """The jobs, newest first, fetched as they are consumed."""
        filters = {"status": status, "owner": owner, "tag": tag}
        return self._pages("/v1/jobs", Page[Job], "id", limit=JOBS_PAGE_SIZE, **filters)

    def wait(self, job_id: str, *, timeout: float | None = None) -> Job:
        """The job, once it has ended or paused. Raises `TimeoutError` after `timeout` seconds."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)

        def seconds_left() -> float:
            return max(0, deadline - time.monotonic())

        def poll() -> Job:
            held = round(min(HELD_SECONDS, seconds_left()), 3)
            path = _job_path(job_id)
            return self._connection.read("GET", path, Job, params={"wait": held}, held_seconds=held)

        while True:
            job = persist(poll, min(self._reconnect_seconds, seconds_left()))
            if job.status in AT_REST:
                return job
            if not seconds_left():
                raise TimeoutError(f"{job.id} is still {job.status} after {timeout} s.")

    def metrics(self, job_id: str) -> list[Epoch]:
        """Each finished epoch once, in order."""
        return list(self._pages(_job_path(job_id, "metrics"), Page[Epoch], "epoch"))

    def events(self, job_id: str, *, after: int = 0) -> list[Event]:
        """The events so far whose id is above `after`."""
        events = self._pages(_job_path(job_id, "events"), Page[_AnyEvent], "id", after=after)
        return [event.root for event in events if not isinstance(event.root, _FutureEvent)]

    def stream(self, job_id: str, *, after: int = 0) -> Iterator[Event]:
        """Each event above `after` once, in order, as it happens, until the job ends or pauses."""

        def read(live: bool, on_contact: Callable[[], None]) -> Iterator[Event]:
            nonlocal after
            if not live:
                yield from self.events(job_id, after=after)
                return
            headers = {"Last-Event-ID": str(after), "Accept": "text/event-stream"}
            chunks = self._chunks(_job_path(job_id, "stream"), on_contact, headers=headers)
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
            with self._connection.open("GET", _job_path(job_id, "logs"), params=params) as reply:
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
            chunks = self._chunks(_job_path(job_id, "logs"), on_contact, params=params)
            for line in islice(read_lines(chunks), seen, None):
                seen += 1
                yield line.decode(errors="replace") + "\n"

        return self._follow(job_id, read)

    def cancel(self, job_id: str) -> Job:
        """Ask for the job to end. One that is running takes a moment; see `wait`."""
        return self._call("POST", _job_path(job_id, "cancel"), Job)

    def pause(self, job_id: str) -> Job:
        """Ask for the job to checkpoint and free its devices. That takes a moment; see `wait`."""
        return self._call("POST", _job_path(job_id, "pause"), Job)

    def resume(
        self,
        job_id: str,
        *,
        epochs: int | None = None,
        parallel: ParallelSpec | Mapping[str, Any] | str | None = None,
    ) -> Job:
        """Queue a paused or ended job again, with a higher total of `epochs` or other devices."""
        changes = _with_body({"epochs": epochs, "parallel": parallel})
        return self._call("POST", _job_path(job_id, "resume"), Job, **changes)

    def delete(self, job_id: str) -> None:
        """Remove an ended job, with its files."""
        tries = 0

        def attempt() -> None:
            nonlocal tries
            tries += 1
            with self._connection.open("DELETE", _job_path(job_id)):
                pass

        try:
            persist(attempt, self._retry_seconds)
        except TrainportError as error:
            if error.status != 404 or tries == 1:  # Else it was our try whose reply got lost.
                raise

    def artifacts(self, job_id: str) -> list[Artifact]:
        return list(self._pages(_job_path(job_id, "artifacts"), Page[Artifact], "name"))

    def download(
        self, job_id: str, name: str = "model.safetensors", *, to: str | os.PathLike[str] = "."
    ) -> Path:
        """Save an artifact as the file `to`, or in it if that is a folder, and return its path.

        The file appears only once it is whole and has the hash that the service recorded.
        """
        hashes = {artifact.name: artifact.sha256 for artifact in self.artifacts(job_id)}
        if name not in hashes:
            advice = suggest(name, hashes) if hashes else "It has produced none yet."
            raise TrainportError("not_found", f"{job_id} has no artifact {name!r}. {advice}")
        path = Path(to) / Path(name).name if Path(to).is_dir() else Path(to)
        path.parent.mkdir(parents=True, exist_ok=True)

        def attempt() -> None:
            source = _job_path(job_id, "artifacts", name)
            with self._connection.open("GET", source) as reply, atomic(path) as partial:
                with partial.open("wb") as file:
                    file.writelines(reply.iter_bytes())
                if sha256_of(partial) != hashes[name]:
                    detail = f"{name} arrived damaged, or was replaced meanwhile. Try again."
                    raise TrainportError("hash_mismatch", detail)

        persist(attempt, self._retry_seconds)
        return path

    def workers(self) -> list[Worker]:
        return list(self._pages("/v1/workers", Page[Worker], "id"))

    def models(self) -> list[ModelInfo]:
        return list(self._pages("/v1/models", Page[ModelInfo], "name"))

    def health(self) -> Health:
        return self._call("GET", "/healthz", Health)

    def _call(self, method: str, path: str, model: type[Model], **options: Any) -> Model:
        return persist(
            lambda: self._connection.read(method, path, model, **options), self._retry_seconds
        )

    def _pages(
        self, path: str, model: type[Page[Piece]], cursor: str, **params: Any
    ) -> Iterator[Piece]:
        params.setdefault("limit", PAGE_SIZE)
        while True:
            page = self._call("GET", path, model, params=params)
            yield from page.data
            if not page.has_more:
                return
            params["after"] = getattr(page.data[-1], cursor)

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
                if self._connection.read("GET", _job_path(job_id), Job).status in AT_REST:
                    yield from read(False, outage.end)
                    return
                time.sleep(0.1)
            except Interruption as interruption:
                outage.endure(interruption)


def _job_path(job_id: str, *rest: str) -> str:
    if not job_id:
        raise TrainportError("not_found", "The job's id is empty. `trainport jobs` lists the ids.")
    # Unquoted, a part that is `..` would step up the path.
    parts = (quote(part, safe="", errors="replace") for part in (job_id, *rest))
    return "/v1/jobs/" + "/".join(p if p.strip(".") else p.replace(".", "%2E") for p in parts)


def _with_body(body: object) -> dict[str, Any]:
    # NaN is sent as it is, so that the service can name the field that holds it.
    content = json.dumps(body, default=_plain)
    return {"content": content, "headers": {"Content-Type": "application/json"}}


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else to_jsonable_python(value)
