"""What the database holds. A change here needs a migration; a test compares the two."""

from service.tables.base import InstallationRow, Row
from service.tables.cluster import AssignmentRow, AttemptRow, WorkerRow
from service.tables.groups import GroupRow, MemberRow
from service.tables.jobs import JobRow, TagRow
from service.tables.keys import KeyRow
from service.tables.results import (
    ArtifactRow,
    CheckpointRow,
    EpochRow,
    EventRow,
    FileRow,
    InheritedRow,
    LogRow,
)
from service.tables.uploads import DatasetRow, InputRow, UploadRow, UserFileRow
from service.tables.webhooks import DeliveryRow, WebhookSecretRow

__all__ = [
    "ArtifactRow",
    "AssignmentRow",
    "AttemptRow",
    "CheckpointRow",
    "DatasetRow",
    "DeliveryRow",
    "EpochRow",
    "EventRow",
    "FileRow",
    "GroupRow",
    "InheritedRow",
    "InputRow",
    "InstallationRow",
    "JobRow",
    "KeyRow",
    "LogRow",
    "MemberRow",
    "Row",
    "TagRow",
    "UploadRow",
    "UserFileRow",
    "WebhookSecretRow",
    "WorkerRow",
]
