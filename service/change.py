"""One write transaction, and what is to follow once it is committed."""

from dataclasses import dataclass, field
from datetime import datetime

from sqlmodel import Session

from service.signals import Topic
from service.tables import JobRow
from trainport.resources import Resource


@dataclass
class NewEvent:
    job: JobRow
    id: int
    type: str
    attempt: int
    data: Resource


@dataclass
class Change:
    session: Session
    now: datetime
    queued_jobs: int
    """Kept up to date here, since counting them takes as long as the queue is."""
    allows_code: bool = True
    """Whether the service may start jobs that run users' code."""
    replan: bool = False
    """Whether the queue or the free devices changed."""
    events: list[NewEvent] = field(default_factory=list)
    woken: set[Topic] = field(default_factory=set)
    obsolete_files: list[str] = field(default_factory=list)
    log_lines: list[str] = field(default_factory=list)
