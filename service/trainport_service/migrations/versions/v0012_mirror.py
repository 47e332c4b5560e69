"""The service remembers how far it has mirrored each job to MLflow."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "mirrored",
        *(
            sa.Column(name, sa.String, nullable=False)
            for name in ("job_id", "place", "experiment_id")
        ),
        sa.Column("event_id", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("job_id", name="pk_mirrored"),
    )
