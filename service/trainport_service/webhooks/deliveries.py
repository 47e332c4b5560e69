"""The record of each call that is owed, from the job's end until it arrives or is given up."""

import random
import secrets
from collections.abc import Collection, Sequence
from datetime import timedelta

from sqlmodel import Session, col, select

from trainport.events import StatusChange
from trainport.operations import Delivery, EndedJob, WebhookPayload
from trainport.resources import ENDED, JobWarning
from trainport_service import events
from trainport_service.database.change import Change, NewEvent
from trainport_service.signals import WEBHOOKS
from trainport_service.tables import DeliveryRow, JobRow, WebhookSecretRow
from trainport_service.webhooks import signing
from trainport_service.webhooks.call import Miss
from trainport_service.webhooks.guard import parse_url

PAUSES_SECONDS = (1, 5, 30, 120, 600, 1800, 2 * 3600, 6 * 3600, 15 * 3600)


def record(change: Change) -> None:
    """Owe a call for each end among the change's events."""
    for event in change.events:
        job, data = event.job, event.data
        if isinstance(data, StatusChange) and data.status in ENDED and job.spec.get("webhook"):
            signing.secret(change, job.owner)
            url = parse_url(job.spec["webhook"])
            delivery = DeliveryRow(
                id=f"msg_{secrets.token_hex(10)}",
                job_id=job.id,
                event_id=event.id,
                owner=job.owner,
                url=job.spec["webhook"],
                target=url.netloc.decode() if url else "",
                body=_payload(change, event, data).model_dump_json(),
                next_try_at=change.now,
                created_at=change.now,
            )
            change.session.add(delivery)
            change.woken.add(WEBHOOKS)


def upcoming(
    session: Session,
    *,
    not_ids: Collection[str],
    not_targets: Collection[str],
    not_owners: Collection[str],
    limit: int,
) -> Sequence[tuple[DeliveryRow, WebhookSecretRow]]:
    """The pending deliveries, soonest first."""
    query = (
        select(DeliveryRow, WebhookSecretRow)
        .join(WebhookSecretRow, col(WebhookSecretRow.owner) == DeliveryRow.owner)
        .where(
            DeliveryRow.status == "pending",
            col(DeliveryRow.id).not_in(not_ids),
            col(DeliveryRow.target).not_in(not_targets),
            col(DeliveryRow.owner).not_in(not_owners),
        )
    )
    return session.exec(query.order_by(col(DeliveryRow.next_try_at)).limit(limit)).all()


def conclude(change: Change, delivery_id: str, miss: Miss | None) -> None:
    """Record how one try went."""
    row = change.session.get(DeliveryRow, delivery_id)
    if row is None or row.status != "pending":
        return
    row.tries += 1
    row.last_error = miss.cause if miss else None
    if miss and not miss.is_final and row.tries <= len(PAUSES_SECONDS):
        pause = PAUSES_SECONDS[row.tries - 1] * random.uniform(0.9, 1.1)
        row.next_try_at = change.now + timedelta(seconds=pause)
        return
    row.status = "failed" if miss else "delivered"
    row.next_try_at, row.finished_at = None, change.now
    change.log_lines.append(f"the webhook of {row.job_id} is {row.status}")
    if miss:
        message = f"The webhook was given up after try {row.tries}. {miss.cause}"
        job = change.session.get_one(JobRow, row.job_id)
        events.warn(change, job, JobWarning(code="webhook_failed", message=message))


def of_job(session: Session, job_id: str, after: int, limit: int) -> list[Delivery]:
    query = select(DeliveryRow).where(DeliveryRow.job_id == job_id, DeliveryRow.event_id > after)
    rows = session.exec(query.order_by(col(DeliveryRow.event_id)).limit(limit))
    return [Delivery.model_validate(row, from_attributes=True) for row in rows]


def _payload(change: Change, event: NewEvent, end: StatusChange) -> WebhookPayload:
    job = event.job
    ended = EndedJob(
        id=job.id,
        name=job.spec["name"],
        owner=job.owner,
        tags=job.spec["tags"],
        status=end.status,
        status_reason=end.status_reason,
        error=end.error and end.error.model_copy(update={"traceback": None}),
        attempt=event.attempt,
        progress=job.progress,
        best=job.best,
    )
    return WebhookPayload(type=f"job.{end.status}", timestamp=change.now, data=ended)
