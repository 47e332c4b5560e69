"""A checkpoint has parts. Those that are stored already become the only part of theirs."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

KEPT = "job_id, file_id, sha256, size_bytes, created_at, step, epoch"


def upgrade() -> None:
    # SQLite cannot change a primary key, so the table is made anew.
    op.execute(f"CREATE TABLE old_checkpoints AS SELECT {KEPT} FROM checkpoints")
    op.drop_table("checkpoints")
    op.create_table(
        "checkpoints",
        *(sa.Column(name, sa.String, nullable=False) for name in ("job_id", "file_id", "sha256")),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("step", "epoch")),
        *(sa.Column(n, sa.Integer, nullable=False) for n in ("attempt", "repeat", "part", "parts")),
        sa.PrimaryKeyConstraint(
            "job_id", "step", "attempt", "repeat", "part", name="pk_checkpoints"
        ),
        sa.ForeignKeyConstraint(
            ["job_id"],
            ["jobs.id"],
            name="fk_checkpoints_jobs",
            ondelete="CASCADE",
            deferrable=True,
            initially="DEFERRED",
        ),
    )
    op.execute(
        f"INSERT INTO checkpoints ({KEPT}, attempt, repeat, part, parts) "
        f"SELECT {KEPT}, 0, 0, 0, 1 FROM old_checkpoints"
    )
    op.drop_table("old_checkpoints")
