"""Who may do what. These are the dependencies that routes ask for."""

from trainport_service.access.callers import Admin, Caller, OwnJobId, WorkerKeyId
from trainport_service.access.code import CodePermit

__all__ = ["Admin", "Caller", "CodePermit", "OwnJobId", "WorkerKeyId"]
