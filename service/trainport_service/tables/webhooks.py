"""Calls to make when jobs end."""

from datetime import datetime

from sqlalchemy import BigInteger, Index, String
from sqlmodel import Field

from trainport.operations import DeliveryStatus
from trainport_service.tables.base import Row, belongs_to


class DeliveryRow(Row, table=True):
    __tablename__ = "deliveries"
    __table_args__ = (
        belongs_to("jobs.id"),
        Index("ix_deliveries_job", "job_id", "event_id"),
        Index("ix_deliveries_due", "status", "next_try_at"),
    )

    id: str = Field(primary_key=True)
    job_id: str
    event_id: int = Field(sa_type=BigInteger)
    owner: str
    url: str
    target: str
    """The URL's host and port."""
    body: str
    status: DeliveryStatus = Field(default="pending", sa_type=String)
    tries: int = 0
    last_error: str | None = None
    next_try_at: datetime | None
    created_at: datetime
    finished_at: datetime | None = None


class WebhookSecretRow(Row, table=True):
    """Not hashed, as the service signs with it."""

    __tablename__ = "webhook_secrets"

    owner: str = Field(primary_key=True)
    secret: str
    previous: str | None = None
    previous_until: datetime | None = None
