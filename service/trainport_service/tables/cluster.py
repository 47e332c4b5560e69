"""Workers, and the attempts that they run."""

from datetime import datetime

from sqlalchemy import (
    BigInteger,
    ForeignKeyConstraint,
    Index,
    UniqueConstraint,
)
from sqlmodel import Field

from trainport.protocol import Exited, NodeState, WorkerOffer
from trainport.resources import (
    JobError,
    Placement,
)
from trainport_service.tables.base import Row, belongs_to, document


class WorkerRow(Row, table=True):
    __tablename__ = "workers"
    __table_args__ = (UniqueConstraint("name"), Index("ix_workers_online", "online"))

    id: str = Field(primary_key=True)
    name: str
    key_id: str | None = None
    """The key that its present boot came with; None on an open service."""
    offer: WorkerOffer = document(WorkerOffer)
    sees: dict[str, bool] = document(dict[str, bool], default_factory=dict)
    online: bool = False
    leaving: bool = False
    """Stays set for the rest of the boot, so that a late call cannot bring the worker back."""
    drained: bool = False
    """An admin's order that it take no new jobs. It goes with the name, from boot to boot."""
    last_seen_at: datetime
    """Written only when the worker comes or goes. In between, its lease knows better."""


class AttemptRow(Row, table=True):
    __tablename__ = "attempts"
    __table_args__ = (belongs_to("jobs.id"), Index("ix_attempts_end_reason", "end_reason"))

    job_id: str = Field(primary_key=True)
    number: int = Field(primary_key=True)
    placement: Placement = document(Placement)
    started_at: datetime
    finished_at: datetime | None = None
    end_reason: str | None = None
    error: JobError | None = document(JobError, nullable=True)


class AssignmentRow(Row, table=True):
    """One worker's part in an attempt. It holds its devices until it is released or finished."""

    __tablename__ = "assignments"
    __table_args__ = (
        belongs_to("attempts.job_id", "attempts.number", columns=("job_id", "attempt")),
        ForeignKeyConstraint(["worker_id"], ["workers.id"], deferrable=True, initially="DEFERRED"),
        Index("ix_assignments_attempt", "job_id", "attempt"),
        Index("ix_assignments_open", "finished_at", "worker_id"),
        Index("ix_assignments_worker", "worker_id", "finished_at"),
    )

    id: str = Field(primary_key=True)
    job_id: str
    attempt: int
    worker_id: str
    devices: list[int] = document(list[int])
    lender: str | None = None
    """The queued job that this one started ahead of, and is to give way to."""
    node: int = 0
    state: NodeState = document(NodeState, default_factory=NodeState)
    reports_taken: int = Field(default=0, sa_type=BigInteger)
    log_bytes: int = Field(default=0, sa_type=BigInteger)
    ending: Exited | None = document(Exited, nullable=True)
    """How this part ended. The attempt is judged once all its parts have."""
    exited: bool = False
    """Whether the worker itself reported the end."""
    released_at: datetime | None = None
    """From then on its processes are gone, and its worker only sends their results."""
    finished_at: datetime | None = None
