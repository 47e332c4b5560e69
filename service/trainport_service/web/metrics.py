"""What Prometheus reads. Requests are counted in memory; the rest is asked of the database."""

from collections import Counter as Tally
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.exposition import generate_latest
from sqlmodel import Session, col, func, select

from trainport.endpoints import Endpoint, EndpointStatus
from trainport.operations import DeliveryStatus
from trainport.resources import JobStatus
from trainport_service.cluster import views
from trainport_service.database.store import Store
from trainport_service.serving.state import Serving
from trainport_service.tables import AttemptRow, DeliveryRow, EventRow, JobRow

_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 15, 65)
_OLDEST_JOBS_LOOKED_AT = 1000


@dataclass
class _Families:
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Metrics:
    def __init__(self) -> None:
        self.sources: list[Callable[[], list[Metric]]] = []
        """Of optional parts. They are called on the event loop."""
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._requests = Counter(
            "trainport_http_requests",
            "Requests answered.",
            ["method", "route", "status"],
            registry=self._registry,
        )
        self._latency = Histogram(
            "trainport_http_request_duration_seconds",
            "Time until the reply began, with the wait of a long poll.",
            ["method", "route"],
            buckets=_BUCKETS,
            registry=self._registry,
        )

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, status).inc()
        self._latency.labels(method, route).observe(seconds)

    def render(self, session: Session, store: Store, served: list[Metric]) -> bytes:
        families = [*_jobs(session), *_cluster(session, store), *served, *self._registry.collect()]
        for family in families:
            family.samples = [one for one in family.samples if not one.name.endswith("_created")]
        return generate_latest(_Families(families))


def of_serving(serving: Serving, endpoints: Iterable[Endpoint]) -> list[Metric]:
    """On the event loop, where `serving` lives."""
    statuses = Tally({(status,): 0 for status in get_args(EndpointStatus)})
    statuses.update((endpoint.status,) for endpoint in endpoints)
    warm = Tally((r.link.worker,) for r in serving.replicas.values() if r.link and r.load_id)
    requests = CounterMetricFamily(
        "trainport_endpoint_requests", "Predictions and chats.", labels=["endpoint", "outcome"]
    )
    for labels, count in serving.requests.items():
        requests.add_metric(labels, count)
    return [
        _gauge("endpoints", "Endpoints.", statuses, "status"),
        _gauge("warm_models", "Models that are loaded to answer.", warm, "worker"),
        _gauge(
            "model_requests", "Predictions and chats under way.", {(): serving.under_way.total()}
        ),
        requests,
    ]


def _jobs(session: Session) -> Iterable[Metric]:
    # Each of these counts reads only an index.
    for name, text, label, column, known in (
        ("jobs", "Stored jobs.", "status", col(JobRow.status), get_args(JobStatus)),
        ("attempts", "Ended attempts of stored jobs.", "reason", col(AttemptRow.end_reason), ()),
        (
            "webhook_deliveries",
            "Webhook calls of stored jobs. Those that are pending are the backlog.",
            "status",
            col(DeliveryRow.status),
            get_args(DeliveryStatus),
        ),
    ):
        counts = select(column, func.count()).where(column.is_not(None)).group_by(column)
        found = dict.fromkeys(known, 0) | dict(session.exec(counts).all())
        yield _gauge(name, text, {(key,): count for key, count in found.items()}, label)
    text = "How long the job that has waited longest has been queued."
    yield _gauge("queue_oldest_wait_seconds", text, {(): _oldest_wait(session)})


def _oldest_wait(session: Session) -> float:
    """A queued job's last event is the one that queued it, at submit or once again."""
    oldest = (
        select(JobRow.id, JobRow.last_event_id)
        .where(JobRow.status == "queued")
        .order_by(col(JobRow.id))
        .limit(_OLDEST_JOBS_LOOKED_AT)
        .subquery()
    )
    is_last = (col(EventRow.job_id) == oldest.c.id) & (col(EventRow.id) == oldest.c.last_event_id)
    since = session.exec(select(func.min(EventRow.created_at)).join(oldest, is_last)).one()
    return max(0, (datetime.now(UTC) - since).total_seconds()) if since else 0


def _cluster(session: Session, store: Store) -> Iterable[Metric]:
    workers = Tally({(status,): 0 for status in ("online", "draining", "offline")})
    states = ("busy", "free", "unavailable")
    devices = Tally({(kind, state): 0 for kind in ("cuda", "cpu") for state in states})
    problems = Tally({(code,): 0 for code in ("disk_full", "disk_unusable", "device_unusable")})
    for worker in views.all_workers(session, store.leases):
        workers[(worker.status,)] += 1
        busy = sum(bool(device.job_id or device.endpoint) for device in worker.devices)
        counts = busy, worker.free_devices, len(worker.devices) - busy - worker.free_devices
        for state, count in zip(states, counts, strict=True):
            devices[worker.accelerator, state] += count
        problems.update((problem.code,) for problem in worker.problems)
    yield _gauge("workers", "Known workers.", workers, "status")
    yield _gauge("worker_problems", "Why workers or devices take no work.", problems, "code")
    yield _gauge("devices", "The workers' devices.", devices, "accelerator", "state")
    yield _gauge("disk_free_bytes", "Room for stored files.", {(): store.storage.free_bytes()})


def _gauge(name: str, text: str, values: Mapping[Any, float], *labels: str) -> Metric:
    family = GaugeMetricFamily(f"trainport_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
