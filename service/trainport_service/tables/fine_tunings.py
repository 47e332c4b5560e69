"""What OpenAI's protocol knows of a job, and its spec does not."""

from sqlalchemy import Double, Index
from sqlmodel import Field

from trainport_service.tables.base import Row, belongs_to, document


class FineTuningRow(Row, table=True):
    __tablename__ = "fine_tunings"
    __table_args__ = (belongs_to("jobs.id"), Index("ix_fine_tunings_request", "request_sha256"))

    job_id: str = Field(primary_key=True)
    request_sha256: str
    """Of the owner and the body, by which a retry is known."""
    model: str
    fine_tuned_model: str
    training_file: str
    validation_file: str | None
    learning_rate_multiplier: float | None = Field(sa_type=Double)
    """None if the rate was given by other means."""
    labels: dict[str, str] | None = document(dict[str, str], nullable=True)
    """The protocol's `metadata`, a name that SQLAlchemy keeps for itself."""
