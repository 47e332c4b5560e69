"""How many devices each owner's jobs may hold at once."""

from sqlalchemy import Connection
from sqlmodel import col, select

from service.tables import KeyRow

_LIMITS = (
    select(KeyRow.owner, KeyRow.max_devices)
    .where(col(KeyRow.max_devices).is_not(None))
    .order_by(col(KeyRow.created_at))
)


def quotas(connection: Connection) -> dict[str, int]:
    """An owner without an entry has no limit."""
    return dict(connection.execute(_LIMITS).tuples().all())
