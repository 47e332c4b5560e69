"""Following a job: its epochs, steps, events and logs."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from fastapi.sse import EventSourceResponse

from trainport.events import Event
from trainport.refusal import Refusal
from trainport.resources import Epoch, Page, StepPoint
from trainport.spec import MAX_DEVICES
from trainport_service import events
from trainport_service.errors import Rejection
from trainport_service.jobs import feeds, logs, steps, views
from trainport_service.routes.common import (
    MAX_INTEGER,
    MAX_PAGE,
    NO_SNIFFING,
    NO_SUCH_JOB,
    ExistingJobId,
    JobId,
    Limit,
    Service,
    wait_query,
)
from trainport_service.routes.strict import StrictRoute
from trainport_service.web.csv_text import csv_text

router = APIRouter(
    prefix="/v1/jobs/{job_id}", tags=["Results"], route_class=StrictRoute, responses=NO_SUCH_JOB
)

LIVE = NO_SNIFFING | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

AfterEvent = Annotated[int, Query(ge=0, le=MAX_INTEGER, description="Only events after this id.")]
Form = Annotated[
    Literal["json", "csv"], Query(alias="format", description="CSV has a column for each metric.")
]
Record = TypeVar("Record", Epoch, StepPoint)


@router.get("/metrics", response_model=Page[Epoch], responses={200: {"content": {"text/csv": {}}}})
async def list_metrics(
    service: Service,
    job_id: JobId,
    after: Annotated[int, Query(ge=0, le=MAX_INTEGER, description="Only later epochs.")] = 0,
    limit: Annotated[
        int | None,
        Query(ge=1, le=MAX_PAGE, description="The most epochs. By default 1,000, and all for CSV."),
    ] = None,
    form: Form = "json",
) -> Page[Epoch] | Response:
    """Each epoch once, in order. Of an epoch that was trained again, the latest record counts."""
    first = await service.read(views.epochs, job_id, after, limit or MAX_PAGE)
    if form == "json":
        return first

    async def following(last: Epoch) -> Page[Epoch]:
        return await service.read(views.epochs, job_id, last.epoch, MAX_PAGE)

    metrics = list(dict.fromkeys(name for epoch in first.data for name in epoch.metrics))
    return _as_csv(Epoch, metrics, first, None if limit else following)


@router.get(
    "/steps", response_model=Page[StepPoint], responses={200: {"content": {"text/csv": {}}}}
)
async def list_steps(
    service: Service,
    job_id: JobId,
    after: Annotated[
        int | None, Query(ge=0, le=MAX_INTEGER, description="Only later steps.")
    ] = None,
    limit: Annotated[
        int | None,
        Query(ge=1, le=MAX_PAGE, description="The most points. By default 1,000, and all for CSV."),
    ] = None,
    points: Annotated[
        int | None,
        Query(
            ge=2,
            le=steps.MAX_THINNED_POINTS,
            description="Thin all that follows `after` to at most this many points, in one page.",
        ),
    ] = None,
    form: Form = "json",
) -> Page[StepPoint] | Response:
    """The curve by step, each step once, in order.

    Thinning keeps the first and the last point, and those with a `val_loss` in up to half of the
    room; of more, it keeps the best in each stretch of steps. The rest goes to the highest and the
    lowest `loss` and the highest `grad_norm` of each stretch. No value is averaged.
    """
    if points and limit:
        raise Refusal("limit", "A thinned curve is one page. Give `points` or `limit`, not both.")
    after = steps.BEFORE_ALL if after is None else after
    if points:
        first = await service.read(steps.thinned, job_id, after, points)
    else:
        first = await service.read(steps.read, job_id, after, limit or MAX_PAGE)
    if form == "json":
        return first

    async def following(last: StepPoint) -> Page[StepPoint]:
        return await service.read(steps.read, job_id, last.step, MAX_PAGE)

    metrics = await service.read(steps.metric_names, job_id)
    return _as_csv(StepPoint, metrics, first, None if limit else following)


@router.get("/events")
async def list_events(
    service: Service,
    job_id: JobId,
    after: AfterEvent = 0,
    wait: Annotated[float, wait_query("there is an event")] = 0,
    limit: Limit = MAX_PAGE,
) -> Page[Event]:
    """The job's events, oldest first."""
    batch = await service.long_poll(
        ("events", job_id),
        wait,
        lambda: service.read(events.read, job_id, after, limit),
        until=lambda batch: batch.events,
    )
    return Page(data=batch.events, has_more=batch.has_more)


# With `EventSourceResponse` here, FastAPI would encode each event anew for every reader.
@router.get(
    "/stream",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}},
)
async def stream_events(
    service: Service,
    job_id: ExistingJobId,
    after: AfterEvent = 0,
    last_event_id: Annotated[
        int | None,
        Header(
            alias="Last-Event-ID",
            ge=0,
            le=MAX_INTEGER,
            description="The last id that was received. It takes the place of `after`.",
        ),
    ] = None,
) -> Response:
    """The job's events as Server-Sent Events: those so far, then each new one as it happens.

    `id` is the event's id, `event` its type, and `data` the whole event as `/events` lists it.
    The stream closes once the job has ended or paused and everything is sent. If it closes while
    the job is still queued or running, open it again with `Last-Event-ID`.

    This page shows a stream only once it has closed. To see one live, use `curl -N`.
    """
    after = after if last_event_id is None else last_event_id
    return EventSourceResponse(feeds.follow(service, job_id, after), headers=LIVE)


@router.get("/logs", response_class=PlainTextResponse)
async def get_logs(
    service: Service,
    job_id: ExistingJobId,
    rank: Annotated[
        int | None, Query(ge=0, lt=MAX_DEVICES, description="Only this rank's lines.")
    ] = None,
    tail: Annotated[
        int | None, Query(ge=0, le=MAX_INTEGER, description="Begin this many lines from the end.")
    ] = None,
    follow: Annotated[
        bool, Query(description="Keep sending new lines until the job has ended or paused.")
    ] = False,
) -> Response:
    """What the ranks printed, over all attempts.

    Each line begins with `[rank N]` if the job has several ranks and `rank` is not given.
    """
    start = (
        logs.Cursor() if tail is None else await service.read(logs.find_tail, job_id, rank, tail)
    )

    async def text(cursor: logs.Cursor) -> AsyncIterator[str]:
        with service.signals.watch(("logs", job_id)) as watch, suppress(Rejection):
            while True:
                excerpt = await service.read(logs.read, job_id, rank, cursor)
                cursor = excerpt.next
                if excerpt.text:
                    yield excerpt.text
                if not excerpt.has_more and (
                    not follow or excerpt.at_rest or not await watch.wait()
                ):
                    return

    return StreamingResponse(text(start), media_type="text/plain", headers=LIVE)


def _as_csv(
    kind: type[Record],
    metrics: list[str],
    first: Page[Record],
    following: Callable[[Record], Awaitable[Page[Record]]] | None,
) -> Response:
    """With a column for each metric. Without `following`, it ends with the first page."""
    fields: list[str] = [name for name in kind.model_fields if name != "metrics"]

    def row(record: Record) -> list[object]:
        return [*(getattr(record, name) for name in fields), *map(record.metrics.get, metrics)]

    async def text(page: Page[Record]) -> AsyncIterator[str]:
        yield csv_text([fields + metrics])
        with suppress(Rejection):
            while True:
                yield csv_text(map(row, page.data))
                if not (page.has_more and following):
                    return
                page = await following(page.data[-1])

    return StreamingResponse(text(first), media_type="text/csv", headers=NO_SNIFFING)
