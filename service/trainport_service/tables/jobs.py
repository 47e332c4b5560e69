"""Jobs, as they wait and as they stand."""

from datetime import datetime

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Column,
    Double,
    Index,
    String,
    UniqueConstraint,
    text,
)
from sqlmodel import Field

from trainport.memory import MemoryProfile
from trainport.resources import (
    Check,
    Checkpoint,
    Epoch,
    EpochLoss,
    JobError,
    JobStatus,
    JobWarning,
    Progress,
    StepPoint,
)
from trainport_service.tables.base import Json, Row, belongs_to, document

_job_status = Column("status", String, nullable=False)


def _index_where(name: str, column: str, condition: str) -> Index:
    """Holds only the few rows that meet the condition. A query must spell it the same way."""
    return Index(name, column, sqlite_where=text(condition), postgresql_where=text(condition))


class JobRow(Row, table=True):
    __tablename__ = "jobs"
    __table_args__ = (
        CheckConstraint(
            "status IN ('queued', 'running', 'paused', 'succeeded', 'failed', 'cancelled')",
            name="status",
        ),
        CheckConstraint(
            "(finished_at IS NOT NULL) = (status IN ('succeeded', 'failed', 'cancelled'))",
            name="finished_when_ended",
        ),
        UniqueConstraint("owner", "idempotency_key"),
        Index("ix_jobs_status", "status", "id"),
        Index("ix_jobs_owner", "owner", "id"),
        Index("ix_jobs_group", "group_id", "id"),
        Index("ix_jobs_owner_status", "owner", "status", "id"),
        Index("ix_jobs_queue", "status", "lane", "niceness", "id", "retry_at"),
        Index("ix_jobs_position", "owner", "status", "niceness", "id"),
        _index_where("ix_jobs_reserving", "id", "reserving"),
        _index_where("ix_jobs_retry", "retry_at", "retry_at IS NOT NULL"),
        _index_where("ix_jobs_unchecked", "id", "unchecked"),
        _index_where("ix_jobs_unestimated", "guessed_bytes", "guessed_bytes IS NOT NULL"),
    )
    # Makes every UPDATE of a job conditional on the status that was read.
    __mapper_args__ = {"version_id_col": _job_status, "version_id_generator": False}

    id: str = Field(primary_key=True)
    """Ids sort by age."""
    owner: str
    by_admin: bool = False
    """Only then does a priority above 0 outrank the jobs of other owners."""
    group_id: str | None = None
    alone: bool = False
    """It is being timed, so no other job may run on its workers meanwhile."""
    stop_after_epoch: int | None = None
    """Its worker is to stop it there, and it then pauses."""
    idempotency_key: str | None = None
    submitted_spec: Json = document(Json)
    spec: Json = document(Json)
    last_resume: Json | None = document(Json, nullable=True)

    status: JobStatus = Field(default=None, sa_column=_job_status)
    """Unset only until `service.queue` first moves the job."""
    desired: JobStatus = Field(default="running", sa_type=String)
    """`running`, or what the job is to become once its attempt has stopped: `queued` if it
    is being preempted."""
    status_reason: str | None = None
    error: JobError | None = document(JobError, nullable=True)
    lane: str = ""
    """The owner and the demand. Jobs in one lane can only start in order."""
    folders: list[str] = document(list[str], default_factory=list)
    """What it reads in place, below the data root."""
    niceness: int
    """The priority negated, so that one ascending index gives a lane's order."""
    retry_at: datetime | None = None
    reserving: bool = False
    """Devices are being kept for it, so it keeps its turn."""
    may_shrink: bool = False
    """It has lost a worker, and has not had all its devices since."""
    unchecked: bool = False
    """A worker has yet to check its code or chats. Select by `text("unchecked")`, for the index."""
    guessed_bytes: int | None = Field(default=None, sa_type=BigInteger)
    """Set while it is queued and a worker has yet to estimate its memory: what it may come to."""
    memory_profile: MemoryProfile | None = document(MemoryProfile, nullable=True)
    too_small_bytes: int | None = Field(default=None, sa_type=BigInteger)
    """It has run out of memory on a GPU of this size, even at its most frugal."""

    attempt: int = 0
    checkpoint_attempt: int = 0
    weights_attempt: int = 0
    """The attempts that stored the newest checkpoint, and the weights."""
    most_ranks: int = 0
    faults: int = 0
    faults_since_checkpoint: int = 0
    seconds_used: float = Field(default=0.0, sa_type=Double)
    last_event_id: int = Field(default=0, sa_type=BigInteger)
    last_log_id: int = Field(default=0, sa_type=BigInteger)

    # A summary of other tables, so that showing a job need not search them.
    progress: Progress = document(Progress)
    losses: list[EpochLoss] = document(list[EpochLoss], default_factory=list)
    best: Epoch | None = document(Epoch, nullable=True)
    best_point: StepPoint | None = document(StepPoint, nullable=True)
    """The first with the lowest validation loss. An epoch that ended at no point may be better."""
    checkpoint: Checkpoint | None = document(Checkpoint, nullable=True)
    check: Check | None = document(Check, nullable=True)
    warnings: list[JobWarning] = document(list[JobWarning], default_factory=list)

    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None


class TagRow(Row, table=True):
    __tablename__ = "tags"
    __table_args__ = (belongs_to("jobs.id"), Index("ix_tags_job", "job_id"))

    tag: str = Field(primary_key=True)
    job_id: str = Field(primary_key=True)
