"""One write transaction, and what is to follow once it is committed."""

import logging
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from datetime import datetime

from sqlmodel import Session

from trainport.resources import Resource
from trainport_service.jobs.positions import Move
from trainport_service.signals import Topic
from trainport_service.tables import JobRow


@dataclass
class NewEvent:
    job: JobRow
    id: int
    type: str
    attempt: int
    data: Resource


class LogLines:
    """Held back until the commit, each with the context of the request that caused it."""

    def __init__(self) -> None:
        self._lines: list[tuple[Context, str]] = []

    def append(self, line: str) -> None:
        self._lines.append((copy_context(), line))

    def write(self, logger: logging.Logger) -> None:
        for context, line in self._lines:
            context.run(logger.info, "%s", line)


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
    moves: list[Move] = field(default_factory=list)
    events: list[NewEvent] = field(default_factory=list)
    woken: set[Topic] = field(default_factory=set)
    obsolete_files: list[str] = field(default_factory=list)
    log_lines: LogLines = field(default_factory=LogLines)
    newest_ids: dict[str, str] = field(default_factory=dict)
    """By prefix, of the rows that this change has made."""
