"""What the database holds. A change here needs a migration; a test compares the two."""

from trainport_service.tables.base import InstallationRow, Row
from trainport_service.tables.cluster import AssignmentRow, AttemptRow, WorkerRow
from trainport_service.tables.endpoints import ClaimRow, EndpointRow, VersionFileRow, VersionRow
from trainport_service.tables.fine_tunings import FineTuningRow
from trainport_service.tables.groups import GroupRow, MemberRow
from trainport_service.tables.jobs import JobRow, TagRow
from trainport_service.tables.keys import KeyRow
from trainport_service.tables.mirror import MirrorRow
from trainport_service.tables.results import (
    ArrivalRow,
    ArtifactRow,
    CheckpointRow,
    EpochRow,
    EventRow,
    FileRow,
    InheritedRow,
    LogRow,
    ProjectFileRow,
    StepRow,
)
from trainport_service.tables.uploads import DatasetRow, InputRow, UploadRow, UserFileRow
from trainport_service.tables.webhooks import DeliveryRow, WebhookSecretRow

__all__ = [
    "ArrivalRow",
    "ArtifactRow",
    "AssignmentRow",
    "AttemptRow",
    "CheckpointRow",
    "ClaimRow",
    "DatasetRow",
    "DeliveryRow",
    "EndpointRow",
    "EpochRow",
    "EventRow",
    "FileRow",
    "FineTuningRow",
    "GroupRow",
    "InheritedRow",
    "InputRow",
    "InstallationRow",
    "JobRow",
    "KeyRow",
    "LogRow",
    "MemberRow",
    "MirrorRow",
    "ProjectFileRow",
    "Row",
    "StepRow",
    "TagRow",
    "UploadRow",
    "UserFileRow",
    "VersionFileRow",
    "VersionRow",
    "WebhookSecretRow",
    "WorkerRow",
]
