"""Jobs keep what is known of their memory."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("guessed_bytes", sa.BigInteger))
    op.add_column("jobs", sa.Column("memory_profile", sa.Text))
    op.add_column("jobs", sa.Column("too_small_bytes", sa.BigInteger))
    due = sa.text("guessed_bytes IS NOT NULL")
    op.create_index(
        "ix_jobs_unestimated", "jobs", ["guessed_bytes"], sqlite_where=due, postgresql_where=due
    )
