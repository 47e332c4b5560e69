"""Comparisons and sweeps, and what they remember of each of their jobs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from sqlalchemy import Double, Index, String, UniqueConstraint
from sqlmodel import Field

from trainport.groups import Halving, MemberStatus
from trainport.kinds import Metric
from trainport.resources import JobStatus
from trainport.spec import ResolvedParallel
from trainport_service.tables.base import Json, Row, belongs_to, document

GroupKind = Literal["comparison", "sweep"]


@dataclass(frozen=True)
class ComparisonPlan:
    """What was asked for, before any worker was chosen."""

    variants: list[ResolvedParallel]
    micro_batch_size: int | None
    precision: str
    dp_differs: bool
    """Whether the model may have dropout or BatchNorm."""


@dataclass(frozen=True)
class SweepPlan:
    parameters: Json
    search: Literal["grid", "random"]
    metric: Metric
    max_parallel: int
    halving: Halving | None
    rungs: list[int]


@dataclass(frozen=True)
class Measurement:
    """How a variant that succeeded did."""

    samples_per_second: float | None
    exchange_share: float | None
    losses: list[float | None]
    micro_batch_size: int | None


class GroupRow(Row, table=True):
    __tablename__ = "job_groups"
    __table_args__ = (
        UniqueConstraint("owner", "kind", "idempotency_key"),
        Index("ix_job_groups_kind", "kind", "id"),
        Index("ix_job_groups_status", "kind", "status", "id"),
    )

    id: str = Field(primary_key=True)
    kind: GroupKind = Field(sa_type=String)
    owner: str
    idempotency_key: str | None = None
    request_sha256: str
    job: Json = document(Json)
    plan: ComparisonPlan | SweepPlan = document(ComparisonPlan | SweepPlan)

    status: JobStatus = Field(default="queued", sa_type=String)
    status_reason: str | None = None
    cancelling: bool = False
    recommendation: str | None = None
    created_at: datetime
    finished_at: datetime | None = None


class MemberRow(Row, table=True):
    """A variant or a trial. It outlives its job, and no longer changes once its group has ended."""

    __tablename__ = "members"
    __table_args__ = (belongs_to("job_groups.id", columns=("group_id",)),)

    group_id: str = Field(primary_key=True)
    job_id: str = Field(primary_key=True)
    number: int
    setting: Json = document(Json)
    """A variant's `parallel`, or a trial's parameters."""
    status: MemberStatus = Field(default="waiting", sa_type=String)
    status_reason: str | None = None

    epochs: int = 0
    epochs_in_full: int
    value: float | None = Field(default=None, sa_type=Double)
    best_epoch: int | None = None
    rung_values: list[float | None] = document(list[float | None], default_factory=list)
    """What `value` was at each rung that it has reached."""

    measurement: Measurement | None = document(Measurement, nullable=True)
    figures: Json = document(Json, default_factory=dict)
    """What the measurements of all variants come to for this one."""
