"""An assignment may borrow its devices, and may give them up before it ends."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("assignments", sa.Column("lender", sa.String))
    op.add_column("assignments", sa.Column("released_at", sa.DateTime(timezone=True)))
