"""Datasets and files, and the jobs that use them."""

from datetime import datetime

from sqlalchemy import BigInteger, Index, String
from sqlmodel import Field

from trainport.data_resources import DatasetError, DatasetFacts, DatasetStatus
from trainport.manifest import Manifest
from trainport_service.tables.base import Row, belongs_to, document


class InputRow(Row, table=True):
    """A dataset or file that a job names. It can be deleted once the job has ended."""

    __tablename__ = "inputs"
    __table_args__ = (belongs_to("jobs.id"), Index("ix_inputs_job", "job_id"))

    input_id: str = Field(primary_key=True)
    job_id: str = Field(primary_key=True)


class UploadRow(Row):
    id: str = Field(primary_key=True)
    """Ids sort by age."""
    owner: str
    name: str
    created_at: datetime
    idempotency_key: str | None = None
    request_sha256: str | None = None
    """Of the content and the options, which a request with the same key must repeat."""


class DatasetRow(UploadRow, table=True):
    __tablename__ = "datasets"
    __table_args__ = (Index("ix_datasets_key", "owner", "idempotency_key", unique=True),)

    status: DatasetStatus = Field(default="processing", sa_type=String)
    error: DatasetError | None = document(DatasetError, nullable=True)
    path: str | None = None
    url: str | None = None
    stamp: str | None = None
    """Of a `path` that was converted, as it was then."""
    manifest: Manifest | None = document(Manifest, nullable=True)
    facts: DatasetFacts = document(DatasetFacts, default_factory=DatasetFacts)
    file_ids: dict[str, str] = document(dict[str, str], default_factory=dict)
    """By the names in the manifest."""


class UserFileRow(UploadRow, table=True):
    __tablename__ = "files"
    __table_args__ = (Index("ix_files_key", "owner", "idempotency_key", unique=True),)

    file_id: str
    sha256: str
    size_bytes: int = Field(sa_type=BigInteger)
    dataset_id: str | None = None
    """What a file that came through OpenAI's protocol was read into. It may have been deleted."""
