"""A script's job keeps the files of its project folder."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    _create(
        "project_files",
        ["name"],
        sa.Column("name", sa.String, nullable=False),
        sa.Column("modified_ns", sa.BigInteger, nullable=False),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("is_executable", "is_kept")),
        sa.Column("artifact", sa.String),
    )
    _create(
        "arrivals",
        ["sha256", "assignment_id"],
        sa.Column("assignment_id", sa.String, nullable=False),
    )


def _create(table: str, key: list[str], *columns: sa.Column[Any]) -> None:
    op.create_table(
        table,
        *(sa.Column(name, sa.String, nullable=False) for name in ("job_id", "file_id", "sha256")),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        *columns,
        sa.PrimaryKeyConstraint("job_id", *key, name=f"pk_{table}"),
        sa.ForeignKeyConstraint(
            ["job_id"],
            ["jobs.id"],
            name=f"fk_{table}_jobs",
            ondelete="CASCADE",
            deferrable=True,
            initially="DEFERRED",
        ),
    )
    op.create_index(f"ix_{table}_file", table, ["file_id"])
