"""How many devices each owner's jobs may hold at once."""

from sqlalchemy import Connection
from sqlmodel import Session, col, select

from trainport.refusal import Refusal
from trainport.spec import ParallelSpec
from trainport_service.errors import quoted
from trainport_service.tables import KeyRow

_LIMITS = (
    select(KeyRow.owner, col(KeyRow.max_devices), col(KeyRow.revoked_at))
    .where(KeyRow.role != "worker")
    .order_by(col(KeyRow.created_at))
)


def quotas(connection: Connection) -> dict[str, int]:
    """The limit of each owner's newest key that has one. An owner without an entry has no limit.

    Revoked keys count only where no other is left, lest revoking set an owner's queued jobs free.
    """
    in_force: dict[str, int | None] = {}
    revoked: dict[str, int | None] = {}
    for owner, limit, revoked_at in connection.execute(_LIMITS):
        limits = revoked if revoked_at else in_force
        limits[owner] = limit or limits.get(owner)
    return {owner: limit for owner, limit in (revoked | in_force).items() if limit}


def require_room(session: Session, owner: str, parallel: ParallelSpec) -> None:
    """Refuse a job that would wait for ever. One that asks for `all` takes what it may."""
    asked = parallel.devices if isinstance(parallel.devices, int) else None
    least = asked or len(parallel.device_ids or ()) or parallel.nodes
    limit = quotas(session.connection()).get(owner) if least > 1 else None
    if limit and least > limit:
        field = "device_ids" if parallel.device_ids else "devices" if asked else "nodes"
        raise Refusal(
            f"parallel.{field}",
            f"The job needs {least} devices, and the quota of {quoted(owner)} is {limit} at a "
            "time. Ask for fewer, or ask for a key with a higher --max-devices.",
        )
