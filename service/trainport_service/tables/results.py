"""What jobs produce."""

from datetime import datetime
from typing import Any

from sqlalchemy import (
    BigInteger,
    Double,
    Index,
    text,
)
from sqlmodel import Field

from trainport.resources import Epoch
from trainport_service.tables.base import Json, Row, belongs_to, document


class EventRow(Row, table=True):
    __tablename__ = "events"
    __table_args__ = (belongs_to("jobs.id"),)

    job_id: str = Field(primary_key=True)
    id: int = Field(primary_key=True, sa_type=BigInteger)
    type: str
    attempt: int
    created_at: datetime
    data: Json = document(Any)


class EpochRow(Row, table=True):
    """Each epoch that counts, once."""

    __tablename__ = "epochs"
    __table_args__ = (
        belongs_to("jobs.id"),
        Index("ix_epochs_best", "job_id", "val_loss", "epoch"),
    )

    job_id: str = Field(primary_key=True)
    epoch: int = Field(primary_key=True, sa_type=BigInteger)
    loss: float | None = Field(sa_type=Double)
    val_loss: float | None = Field(sa_type=Double)
    record: Epoch = document(Epoch)


class StepRow(Row, table=True):
    """Each point of a curve that counts, once."""

    __tablename__ = "steps"
    __table_args__ = (
        belongs_to("jobs.id"),
        Index(
            "ix_steps_validated",
            "job_id",
            "val_loss",
            "step",
            sqlite_where=text("val_loss IS NOT NULL"),
            postgresql_where=text("val_loss IS NOT NULL"),
        ),
        {"sqlite_with_rowid": False},  # So a curve lies in the order in which it is read.
    )

    job_id: str = Field(primary_key=True)
    step: int = Field(primary_key=True, sa_type=BigInteger)
    epoch: int = Field(sa_type=BigInteger)
    loss: float | None = Field(sa_type=Double)
    lr: float | None = Field(sa_type=Double)
    grad_norm: float | None = Field(sa_type=Double)
    val_loss: float | None = Field(sa_type=Double)
    metrics: dict[str, float | None] = document(dict[str, float | None])


class LogRow(Row, table=True):
    """Whole lines from one rank."""

    __tablename__ = "logs"
    __table_args__ = (belongs_to("jobs.id"),)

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
    """One part of a checkpoint: see `CheckpointPart`."""

    __tablename__ = "checkpoints"
    __table_args__ = (belongs_to("jobs.id"),)

    step: int = Field(primary_key=True, sa_type=BigInteger)
    attempt: int = Field(primary_key=True)
    repeat: int = Field(primary_key=True)
    part: int = Field(primary_key=True)
    parts: int
    epoch: int = Field(sa_type=BigInteger)


class ArtifactRow(FileRow, table=True):
    __tablename__ = "artifacts"
    __table_args__ = (belongs_to("jobs.id"), Index("ix_artifacts_file", "file_id"))

    name: str = Field(primary_key=True)


class ProjectFileRow(FileRow, table=True):
    """A file of the last version of a script's project folder: see `ProjectFile`."""

    __tablename__ = "project_files"
    __table_args__ = (belongs_to("jobs.id"), Index("ix_project_files_file", "file_id"))

    name: str = Field(primary_key=True)
    modified_ns: int = Field(sa_type=BigInteger)
    is_executable: bool
    is_kept: bool
    artifact: str | None
    """The artifact that shares its file, and goes when it goes."""


class ArrivalRow(FileRow, table=True):
    """A script's file that has been sent, and waits for the rest of its set."""

    __tablename__ = "arrivals"
    __table_args__ = (belongs_to("jobs.id"), Index("ix_arrivals_file", "file_id"))

    sha256: str = Field(primary_key=True)
    assignment_id: str = Field(primary_key=True)


class InheritedRow(FileRow, table=True):
    """An artifact of a job's `init_from`, as it was at submit. The two rows share one file.

    One that is among a script's inputs is named `JOB/NAME`.
    """

    __tablename__ = "inherited"
    __table_args__ = (belongs_to("jobs.id"), Index("ix_inherited_file", "file_id"))

    name: str = Field(primary_key=True)
