"""A job's events as Server-Sent Events. Its readers share the reading and the encoding."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event
from sqlmodel import Session

from trainport_service import events
from trainport_service.errors import Rejection
from trainport_service.runtime import Runtime
from trainport_service.signals import Topic

KEEP_ALIVE_SECONDS = 15
_EVENTS_PER_READ = 200


@dataclass(frozen=True)
class _Frames:
    data: bytes
    last_id: int
    has_more: bool
    at_rest: bool


async def follow(service: Runtime, job_id: str, after: int) -> AsyncIterator[bytes]:
    """Ends once the job is at rest and all is sent, if it is deleted, or at shutdown."""
    signals = service.signals
    topic: Topic = ("events", job_id)
    with signals.watch(topic) as watch, suppress(Rejection):
        read = service.read
        while not signals.closed:
            frames = await signals.shared(topic, read, _read, job_id, after)
            # Once a reader has caught up, what follows is a few rows.
            after, read = frames.last_id, service.read if frames.has_more else service.glance
            if frames.data:
                yield frames.data
            if frames.has_more:
                continue
            if frames.at_rest:
                return
            while not await watch.wait(service.deadline(KEEP_ALIVE_SECONDS)):
                if signals.closed:
                    return
                yield KEEPALIVE_COMMENT


def _read(session: Session, job_id: str, after: int) -> _Frames:
    batch = events.read(session, job_id, after, _EVENTS_PER_READ)
    data = b"".join(
        format_sse_event(data_str=event.model_dump_json(), event=event.type, id=str(event.id))
        for event in batch.events
    )
    last_id = batch.events[-1].id if batch.events else after
    return _Frames(data, last_id, batch.has_more, batch.at_rest)
