"""Uploads remember their `Idempotency-Key`."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for table in ("datasets", "files"):
        op.add_column(table, sa.Column("idempotency_key", sa.String))
        op.add_column(table, sa.Column("request_sha256", sa.String))
        op.create_index(f"ix_{table}_key", table, ["owner", "idempotency_key"], unique=True)
