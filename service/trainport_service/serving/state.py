"""What is warm where, and for whom. It lives in memory, and is used on the event loop only."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from trainport.metadata import ModelMetadata
from trainport_service.data.limiter import MAX_UNDER_WAY, READ_AT_ONCE
from trainport_service.errors import Rejection
from trainport_service.jobs.results import METADATA, WEIGHTS
from trainport_service.serving.links import Link, Links
from trainport_service.signals import SERVING, Signals
from trainport_service.storage import Upload

MAX_UNDER_WAY_IN_ALL = 1024

Key = tuple[str, str | None, str | None]
"""The hashes of the metadata and of any weights, and the endpoint whose device it is on."""


@dataclass(frozen=True)
class Deployment:
    """One version of an endpoint, with the endpoint's settings."""

    name: str
    owner: str
    version: int
    devices: int
    idle_seconds: int | None


@dataclass(frozen=True)
class Target:
    """The model that a request is for."""

    job_id: str
    files: dict[str, Upload]
    """The weights, the model metadata, and under its id the bundle of a custom model."""
    metadata: ModelMetadata
    runs_code: bool
    endpoint: Deployment | None = None
    base: bool = False
    """The language model as it was before the job."""

    @property
    def device_of(self) -> str | None:
        return self.endpoint.name if self.endpoint and self.endpoint.devices else None

    @property
    def key(self) -> Key:
        weights = None if self.base else self.files[WEIGHTS].sha256
        return self.files[METADATA].sha256, weights, self.device_of


@dataclass(eq=False)
class Replica:
    """A model that is warm on a worker, or about to be."""

    target: Target
    task: asyncio.Task[None] = field(init=False)
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """It is warm, or never will be."""
    failure: Rejection | None = None
    waits_for: str | None = None
    link: Link | None = None
    device: int | None = None
    load_id: int | None = None
    """Set once it is warm."""
    is_endpoints: bool = False
    """Whether the worker has been told so."""
    holders: int = 0
    kept_until: float = 0


@dataclass
class Awake:
    """An endpoint that is kept warm."""

    target: Target
    used_at: float = field(default_factory=time.monotonic)
    trouble: Rejection | None = None
    troubled_at: float = 0


class Serving:
    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self.links = Links(self.announce)
        self.replicas: dict[Key, Replica] = {}
        self.awake: dict[str, Awake] = {}
        self.changes = 0
        """Of endpoints. A reading of one is out of date if this has risen meanwhile."""
        self.under_way: Counter[Key] = Counter()
        self.requests: Counter[tuple[str, str]] = Counter()
        """By endpoint and outcome."""
        self.metadata: WeakValueDictionary[str, ModelMetadata] = WeakValueDictionary()
        self.readers = asyncio.Semaphore(READ_AT_ONCE)
        """For a few rows, which must not wait behind the reading of files."""
        self._locks: WeakValueDictionary[Key | str, asyncio.Lock] = WeakValueDictionary()

    def announce(self) -> None:
        self._signals.wake([SERVING])

    def lock(self, subject: Key | str) -> asyncio.Lock:
        return self._locks.setdefault(subject, asyncio.Lock())

    def record_change(self, name: str, target: Target | None) -> None:
        """An endpoint now serves this, or is gone."""
        self.changes += 1
        if target:
            self.awake[name] = Awake(target)
        else:
            self.awake.pop(name, None)
            self.requests = Counter({k: n for k, n in self.requests.items() if k[0] != name})
        self.announce()

    @contextmanager
    def admitted(self, target: Target) -> Iterator[None]:
        """Around the whole of a request."""
        key = target.key
        for count, limit, whose in (
            (self.under_way[key], MAX_UNDER_WAY, "this model"),
            (self.under_way.total(), MAX_UNDER_WAY_IN_ALL, "all models"),
        ):
            if count >= limit:
                self._count(target, "busy")
                detail = (
                    f"{limit} requests to {whose} are under way, which is the limit. Try later."
                )
                raise Rejection(429, "busy", detail)
        self.under_way[key] += 1
        outcome = "failed"
        try:
            yield
            outcome = "answered"
        finally:
            self.under_way -= Counter([key])
            self._count(target, outcome)

    def _count(self, target: Target, outcome: str) -> None:
        if target.endpoint and (awake := self.awake.get(target.endpoint.name)):
            awake.used_at = time.monotonic()
            self.requests[target.endpoint.name, outcome] += 1
