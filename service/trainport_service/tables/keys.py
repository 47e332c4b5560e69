"""Who may call."""

from datetime import datetime

from sqlalchemy import UniqueConstraint
from sqlmodel import Field

from trainport_service.tables.base import Row


class KeyRow(Row, table=True):
    __tablename__ = "keys"
    __table_args__ = (UniqueConstraint("sha256"),)

    id: str = Field(primary_key=True)
    sha256: str
    owner: str
    role: str
    allow_code: bool = False
    max_devices: int | None = None
    created_at: datetime
    revoked_at: datetime | None = None
