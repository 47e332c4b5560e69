"""Files and jobs that came through OpenAI's protocol."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("files", sa.Column("dataset_id", sa.String))
    required = ("job_id", "request_sha256", "model", "fine_tuned_model", "training_file")
    op.create_table(
        "fine_tunings",
        *(sa.Column(name, sa.String, nullable=False) for name in required),
        sa.Column("validation_file", sa.String),
        sa.Column("learning_rate_multiplier", sa.Double),
        sa.Column("labels", sa.Text),
        sa.PrimaryKeyConstraint("job_id", name="pk_fine_tunings"),
        sa.ForeignKeyConstraint(
            ["job_id"],
            ["jobs.id"],
            name="fk_fine_tunings_jobs",
            ondelete="CASCADE",
            deferrable=True,
            initially="DEFERRED",
        ),
    )
    op.create_index("ix_fine_tunings_request", "fine_tunings", ["request_sha256"])
