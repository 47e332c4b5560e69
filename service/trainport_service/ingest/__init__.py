"""Turns a user's file into the stored form that `trainport.manifest` describes.

The service calls `run_ingest`. The reading itself starts at `service.ingest.pipeline`, in a child.
"""

from trainport_service.ingest.request import IngestRequest
from trainport_service.ingest.runner import run_ingest

__all__ = ["IngestRequest", "run_ingest"]
