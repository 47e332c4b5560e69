"""Each owner's secret, and the headers of the Standard Webhooks specification."""

import base64
import secrets
from datetime import datetime, timedelta

from standardwebhooks import Webhook

from trainport.operations import WebhookSecret
from trainport_service.database.change import Change
from trainport_service.tables import DeliveryRow, WebhookSecretRow

OVERLAP = timedelta(hours=24)


def secret(change: Change, owner: str) -> WebhookSecret:
    """The owner's secret, which is made when it is first needed."""
    row = _row(change, owner)
    until = row.previous_until if _overlaps(row, change.now) else None
    return WebhookSecret(owner=owner, secret=row.secret, previous_until=until)


def rotate(change: Change, owner: str) -> WebhookSecret:
    row = _row(change, owner)
    row.secret, row.previous, row.previous_until = _draw(), row.secret, change.now + OVERLAP
    change.log_lines.append(f"{owner} has a new webhook secret")
    return secret(change, owner)


def headers(delivery: DeliveryRow, row: WebhookSecretRow, now: datetime) -> dict[str, str]:
    keys = filter(None, [row.secret, row.previous if _overlaps(row, now) else None])
    signatures = (Webhook(key).sign(delivery.id, now, delivery.body) for key in keys)
    return {
        "webhook-id": delivery.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(signatures),
    }


def _row(change: Change, owner: str) -> WebhookSecretRow:
    row = change.session.get(WebhookSecretRow, owner)
    if row is None:
        row = WebhookSecretRow(owner=owner, secret=_draw())
        change.session.add(row)
    return row


def _overlaps(row: WebhookSecretRow, now: datetime) -> bool:
    return row.previous_until is not None and now < row.previous_until


def _draw() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
