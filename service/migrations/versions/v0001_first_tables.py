"""The first tables."""

import secrets

from alembic import op

from service.tables import Row

revision = "0001"
down_revision = None


def upgrade() -> None:
    Row.metadata.create_all(op.get_bind())
    op.bulk_insert(Row.metadata.tables["installation"], [{"id": secrets.token_hex(4)}])
