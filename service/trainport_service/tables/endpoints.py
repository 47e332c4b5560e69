"""Endpoints, their versions, and the devices that they hold."""

from datetime import datetime

from sqlalchemy import BigInteger, Index
from sqlmodel import Field

from trainport_service.tables.base import Row, belongs_to


class EndpointRow(Row, table=True):
    __tablename__ = "endpoints"

    name: str = Field(primary_key=True)
    owner: str
    version: int
    devices: int
    idle_seconds: int | None
    created_at: datetime
    updated_at: datetime


class VersionRow(Row, table=True):
    __tablename__ = "endpoint_versions"
    __table_args__ = (
        belongs_to("endpoints.name", columns=("endpoint",)),
        Index("ix_endpoint_versions_job", "job_id"),
    )

    endpoint: str = Field(primary_key=True)
    version: int = Field(primary_key=True)
    replaced: int | None
    """The version that answered until this one was made."""
    job_id: str
    kind: str
    runs_code: bool
    created_at: datetime


class VersionFileRow(Row, table=True):
    """An artifact or a bundle as it was when the version was made. The two rows share one file."""

    __tablename__ = "endpoint_files"
    __table_args__ = (
        belongs_to(
            "endpoint_versions.endpoint",
            "endpoint_versions.version",
            columns=("endpoint", "version"),
        ),
        Index("ix_endpoint_files_file", "file_id"),
    )

    endpoint: str = Field(primary_key=True)
    version: int = Field(primary_key=True)
    name: str = Field(primary_key=True)
    file_id: str
    sha256: str
    size_bytes: int = Field(sa_type=BigInteger)


class ClaimRow(Row, table=True):
    """An endpoint's wish for a device, and the one that it holds.

    It may be older than its endpoint, whose first version is loaded before it is recorded.
    """

    __tablename__ = "endpoint_claims"

    endpoint: str = Field(primary_key=True)
    owner: str
    runs_code: bool
    extra: str | None
    least_bytes: int = Field(sa_type=BigInteger)
    """What its weights alone take of a device's memory."""
    worker_id: str | None = None
    device: int | None = None
    lost_worker_id: str | None = None
    """One that has stopped answering, though its lease may last yet."""
