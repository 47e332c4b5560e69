"""What the database holds. A change here needs a migration; a test compares the two."""

from datetime import datetime
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Column,
    Dialect,
    Double,
    ForeignKeyConstraint,
    Index,
    MetaData,
    String,
    Text,
    TypeDecorator,
    UniqueConstraint,
    text,
)
from sqlmodel import Field, SQLModel

from trainport.data_resources import DatasetError, DatasetFacts, DatasetStatus
from trainport.manifest import Manifest
from trainport.protocol import WorkerOffer
from trainport.resources import (
    Checkpoint,
    Epoch,
    EpochLoss,
    JobError,
    JobStatus,
    JobWarning,
    Placement,
    Progress,
)

Json = dict[str, Any]


class Document(TypeDecorator[Any]):
    """A value that is stored as JSON. Assign a new one: a change in place is not noticed."""

    impl = Text
    cache_ok = True

    def __init__(self, shape: Any) -> None:
        super().__init__()
        self.shape = shape
        self._adapter = TypeAdapter(shape)

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else self._adapter.dump_json(value).decode()

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else self._adapter.validate_json(value)


def _document(shape: Any, *, nullable: bool = False, **options: Any) -> Any:
    if nullable:
        options["default"] = None
    return Field(sa_column=Column(Document(shape), nullable=nullable), **options)


def _belongs_to(*targets: str, columns: tuple[str, ...] = ("job_id",)) -> ForeignKeyConstraint:
    # Deferred, so that the rows of one transaction can be written in any order.
    return ForeignKeyConstraint(
        columns, targets, ondelete="CASCADE", deferrable=True, initially="DEFERRED"
    )


class Row(SQLModel):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(referred_table_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
        }
    )


class InstallationRow(Row, table=True):
    """One row, whose id names the folder of this database's files."""

    __tablename__ = "installation"

    id: str = Field(primary_key=True)


_job_status = Column("status", String, nullable=False)
_backs_off = text("retry_at IS NOT NULL")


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
        Index("ix_jobs_owner_status", "owner", "status", "id"),
        Index("ix_jobs_queue", "status", "lane", "niceness", "id", "retry_at"),
        Index("ix_jobs_retry", "retry_at", sqlite_where=_backs_off, postgresql_where=_backs_off),
    )
    # Makes every UPDATE of a job conditional on the status that was read.
    __mapper_args__ = {"version_id_col": _job_status, "version_id_generator": False}

    id: str = Field(primary_key=True)
    """Ids sort by age."""
    owner: str
    group_id: str | None = None
    idempotency_key: str | None = None
    submitted_spec: Json = _document(Json)
    spec: Json = _document(Json)
    last_resume: Json | None = _document(Json, nullable=True)

    status: JobStatus = Field(default=None, sa_column=_job_status)
    """Unset only until `service.queue` first moves the job."""
    desired: JobStatus = Field(default="running", sa_type=String)
    """`running`, or what the job is to become once its attempt has stopped."""
    status_reason: str | None = None
    error: JobError | None = _document(JobError, nullable=True)
    lane: str = ""
    """The owner and the demand. Jobs in one lane can only start in order."""
    folders: list[str] = _document(list[str], default_factory=list)
    """What it reads in place, below the data root."""
    niceness: int
    """The priority negated, so that one ascending index gives a lane's order."""
    retry_at: datetime | None = None

    attempt: int = 0
    most_ranks: int = 0
    faults: int = 0
    faults_since_checkpoint: int = 0
    seconds_used: float = Field(default=0.0, sa_type=Double)
    last_event_id: int = Field(default=0, sa_type=BigInteger)
    last_log_id: int = Field(default=0, sa_type=BigInteger)

    # A summary of other tables, so that showing a job need not search them.
    progress: Progress = _document(Progress)
    losses: list[EpochLoss] = _document(list[EpochLoss], default_factory=list)
    best: Epoch | None = _document(Epoch, nullable=True)
    checkpoint: Checkpoint | None = _document(Checkpoint, nullable=True)
    warnings: list[JobWarning] = _document(list[JobWarning], default_factory=list)

    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None


class TagRow(Row, table=True):
    __tablename__ = "tags"
    __table_args__ = (_belongs_to("jobs.id"), Index("ix_tags_job", "job_id"))

    tag: str = Field(primary_key=True)
    job_id: str = Field(primary_key=True)


class WorkerRow(Row, table=True):
    __tablename__ = "workers"
    __table_args__ = (UniqueConstraint("name"), Index("ix_workers_online", "online"))

    id: str = Field(primary_key=True)
    name: str
    offer: WorkerOffer = _document(WorkerOffer)
    sees: dict[str, bool] = _document(dict[str, bool], default_factory=dict)
    online: bool = False
    leaving: bool = False
    """Stays set for the rest of the boot, so that a late call cannot bring the worker back."""
    last_seen_at: datetime
    """Written only when the worker comes or goes. In between, its lease knows better."""


class AttemptRow(Row, table=True):
    __tablename__ = "attempts"
    __table_args__ = (_belongs_to("jobs.id"),)

    job_id: str = Field(primary_key=True)
    number: int = Field(primary_key=True)
    placement: Placement = _document(Placement)
    started_at: datetime
    finished_at: datetime | None = None
    end_reason: str | None = None
    error: JobError | None = _document(JobError, nullable=True)


class AssignmentRow(Row, table=True):
    """One worker's part in an attempt. It holds its devices until `finished_at` is set."""

    __tablename__ = "assignments"
    __table_args__ = (
        _belongs_to("attempts.job_id", "attempts.number", columns=("job_id", "attempt")),
        ForeignKeyConstraint(["worker_id"], ["workers.id"], deferrable=True, initially="DEFERRED"),
        Index("ix_assignments_attempt", "job_id", "attempt"),
        Index("ix_assignments_open", "finished_at", "worker_id"),
    )

    id: str = Field(primary_key=True)
    job_id: str
    attempt: int
    worker_id: str
    devices: list[int] = _document(list[int])
    reports_taken: int = Field(default=0, sa_type=BigInteger)
    log_bytes: int = Field(default=0, sa_type=BigInteger)
    exited: bool = False
    """Whether the worker itself reported the end."""
    finished_at: datetime | None = None


class EventRow(Row, table=True):
    __tablename__ = "events"
    __table_args__ = (_belongs_to("jobs.id"),)

    job_id: str = Field(primary_key=True)
    id: int = Field(primary_key=True, sa_type=BigInteger)
    type: str
    attempt: int
    created_at: datetime
    data: Json = _document(Any)


class EpochRow(Row, table=True):
    """Each epoch that counts, once."""

    __tablename__ = "epochs"
    __table_args__ = (
        _belongs_to("jobs.id"),
        Index("ix_epochs_best", "job_id", "val_loss", "epoch"),
    )

    job_id: str = Field(primary_key=True)
    epoch: int = Field(primary_key=True, sa_type=BigInteger)
    loss: float | None = Field(sa_type=Double)
    val_loss: float | None = Field(sa_type=Double)
    record: Epoch = _document(Epoch)


class LogRow(Row, table=True):
    """Whole lines from one rank."""

    __tablename__ = "logs"
    __table_args__ = (_belongs_to("jobs.id"),)

    job_id: str = Field(primary_key=True)
    id: int = Field(primary_key=True, sa_type=BigInteger)
    rank: int
    text: str


class FileRow(Row):
    """The columns of every table whose rows each own a stored file."""

    job_id: str = Field(primary_key=True)
    file_id: str
    sha256: str
    size_bytes: int = Field(sa_type=BigInteger)
    created_at: datetime


class CheckpointRow(FileRow, table=True):
    __tablename__ = "checkpoints"
    __table_args__ = (_belongs_to("jobs.id"),)

    step: int = Field(primary_key=True, sa_type=BigInteger)
    epoch: int = Field(sa_type=BigInteger)


class ArtifactRow(FileRow, table=True):
    __tablename__ = "artifacts"
    __table_args__ = (_belongs_to("jobs.id"), Index("ix_artifacts_file", "file_id"))

    name: str = Field(primary_key=True)


class InheritedRow(FileRow, table=True):
    """An artifact of a job's `init_from`, as it was at submit. The two rows share one file."""

    __tablename__ = "inherited"
    __table_args__ = (_belongs_to("jobs.id"), Index("ix_inherited_file", "file_id"))

    name: str = Field(primary_key=True)


class InputRow(Row, table=True):
    """A dataset or file that a job names. It can be deleted once the job has ended."""

    __tablename__ = "inputs"
    __table_args__ = (_belongs_to("jobs.id"), Index("ix_inputs_job", "job_id"))

    input_id: str = Field(primary_key=True)
    job_id: str = Field(primary_key=True)


class UploadRow(Row):
    id: str = Field(primary_key=True)
    """Ids sort by age."""
    owner: str
    name: str
    created_at: datetime


class DatasetRow(UploadRow, table=True):
    __tablename__ = "datasets"

    status: DatasetStatus = Field(default="processing", sa_type=String)
    error: DatasetError | None = _document(DatasetError, nullable=True)
    path: str | None = None
    stamp: str | None = None
    """Of a `path` that was converted, as it was then."""
    manifest: Manifest | None = _document(Manifest, nullable=True)
    facts: DatasetFacts = _document(DatasetFacts, default_factory=DatasetFacts)
    file_ids: dict[str, str] = _document(dict[str, str], default_factory=dict)
    """By the names in the manifest."""


class UserFileRow(UploadRow, table=True):
    __tablename__ = "files"

    file_id: str
    sha256: str
    size_bytes: int = Field(sa_type=BigInteger)
