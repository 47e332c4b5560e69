"""How far each job has been mirrored to MLflow."""

from sqlalchemy import BigInteger
from sqlmodel import Field

from trainport_service.tables.base import Row


class MirrorRow(Row, table=True):
    """It outlives its job, until the run has been told of that."""

    __tablename__ = "mirrored"

    job_id: str = Field(primary_key=True)
    place: str
    """The server's URL and the experiment's name. Another place has none of the jobs yet."""
    experiment_id: str
    event_id: int = Field(sa_type=BigInteger)
