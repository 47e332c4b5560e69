"""The records of API keys. Only a key's hash is stored, and no record is ever removed."""

import secrets
from datetime import UTC, datetime

from sqlmodel import Session, col, select

from trainport.keys import Grant, Key
from trainport_service.tables import KeyRow


def create(session: Session, grant: Grant, sha256: str) -> Key:
    row = KeyRow(
        id=f"key_{secrets.token_hex(6)}", sha256=sha256, created_at=datetime.now(UTC), **dict(grant)
    )
    session.add(row)
    return _describe(row)


def every(session: Session) -> list[Key]:
    return list(map(_describe, session.exec(select(KeyRow).order_by(col(KeyRow.created_at)))))


def revoke(
    session: Session,
    *,
    key_id: str | None = None,
    sha256: str | None = None,
    owner: str | None = None,
) -> list[Key]:
    """Revoke the keys that match any of these, and return them. Safe to repeat."""
    matches = (col(KeyRow.id) == key_id) | (col(KeyRow.sha256) == sha256)
    rows = session.exec(select(KeyRow).where(matches | (col(KeyRow.owner) == owner))).all()
    for row in rows:
        row.revoked_at = row.revoked_at or datetime.now(UTC)
    return list(map(_describe, rows))


def _describe(row: KeyRow) -> Key:
    return Key.model_validate(row, from_attributes=True)
