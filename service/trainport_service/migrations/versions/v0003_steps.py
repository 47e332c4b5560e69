"""Jobs keep their curve by step."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "steps",
        sa.Column("job_id", sa.String, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("step", "epoch")),
        *(sa.Column(name, sa.Double) for name in ("loss", "lr", "grad_norm", "val_loss")),
        sa.Column("metrics", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("job_id", "step", name="pk_steps"),
        sa.ForeignKeyConstraint(
            ["job_id"],
            ["jobs.id"],
            name="fk_steps_jobs",
            ondelete="CASCADE",
            deferrable=True,
            initially="DEFERRED",
        ),
        sqlite_with_rowid=False,
    )
    validated = sa.text("val_loss IS NOT NULL")
    op.create_index(
        "ix_steps_validated",
        "steps",
        ["job_id", "val_loss", "step"],
        sqlite_where=validated,
        postgresql_where=validated,
    )
    op.add_column("jobs", sa.Column("best_point", sa.Text))
