"""The database knows where its files are."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column(
        "installation", sa.Column("storage", sa.String, nullable=False, server_default="local")
    )
    op.add_column("installation", sa.Column("spare_storage", sa.String))
