"""What a job's event log holds."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from trainport.resources import (
    Checkpoint,
    Epoch,
    JobError,
    JobStatus,
    JobWarning,
    Progress,
    Resource,
)


class StatusChange(Resource):
    """A job's new status."""

    status: JobStatus
    """The status from now on."""
    status_reason: str | None = None
    """Why, where there is something to say."""
    error: JobError | None = None
    """The error behind the change."""


class EventBase(Resource):
    id: int
    """Counts the job's events from 1, with no gaps."""
    attempt: int
    """The attempt that it belongs to; 0 before the first."""
    created_at: datetime
    """When the service stored it."""


class StatusEvent(EventBase):
    """The job's status changed."""

    type: Literal["status"] = "status"
    """The kind of event."""
    data: StatusChange
    """The new status."""


class EpochEvent(EventBase):
    """An epoch ended. One that a later attempt trains again comes again, and the latest counts."""

    type: Literal["epoch"] = "epoch"
    """The kind of event."""
    data: Epoch
    """The epoch's record."""


class ProgressEvent(EventBase):
    """Training moved on within an epoch."""

    type: Literal["progress"] = "progress"
    """The kind of event."""
    data: Progress
    """How far it has come."""


class WarningEvent(EventBase):
    """The job has a warning."""

    type: Literal["warning"] = "warning"
    """The kind of event."""
    data: JobWarning
    """The warning."""


class CheckpointEvent(EventBase):
    """A checkpoint is safely stored."""

    type: Literal["checkpoint"] = "checkpoint"
    """The kind of event."""
    data: Checkpoint
    """The checkpoint."""


Event = Annotated[
    StatusEvent | EpochEvent | ProgressEvent | WarningEvent | CheckpointEvent,
    Field(discriminator="type"),
]
