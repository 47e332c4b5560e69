"""The ranks' output."""

from dataclasses import dataclass

from sqlalchemy import insert
from sqlmodel import Session, col, select

from trainport.protocol import MAX_LOG_BYTES_PER_RANK, Logged
from trainport.resources import AT_REST
from trainport_service.database.change import Change
from trainport_service.errors import no_such
from trainport_service.tables import AssignmentRow, JobRow, LogRow

# Workers cap the output and say so in it. This only stops one that does not.
_BACKSTOP_BYTES_PER_DEVICE = 2 * MAX_LOG_BYTES_PER_RANK
_PAGE_CHARACTERS = 2**18
_PAGE_ROWS = 1000


@dataclass(frozen=True)
class Cursor:
    """A place in a job's log: after the row `after`, and then after `skip_lines` lines."""

    after: int = 0
    skip_lines: int = 0


@dataclass(frozen=True)
class Excerpt:
    text: str
    next: Cursor
    has_more: bool
    at_rest: bool


def append(change: Change, job: JobRow, assignment: AssignmentRow, reports: list[Logged]) -> None:
    rows = []
    for report in reports:
        assignment.log_bytes += len(report.text.encode())
        if report.text and assignment.log_bytes <= _BACKSTOP_BYTES_PER_DEVICE * len(
            assignment.devices
        ):
            job.last_log_id += 1
            text = report.text.replace("\0", "\ufffd").removesuffix("\n") + "\n"
            rows.append(
                {"job_id": job.id, "id": job.last_log_id, "rank": report.rank, "text": text}
            )
    if rows:
        change.session.connection().execute(insert(LogRow), rows)
        change.woken.add(("logs", job.id))


def find_tail(session: Session, job_id: str, rank: int | None, lines: int) -> Cursor:
    """Where the last `lines` lines begin."""
    rows = select(LogRow.id, LogRow.text).where(*_of(job_id, rank)).order_by(col(LogRow.id).desc())
    with session.connection().execute(rows.limit(max(lines, 1))) as newest_first:
        for row_id, text in newest_first:
            lines -= text.count("\n")
            if lines <= 0:
                return Cursor(after=row_id - 1, skip_lines=-lines)
    return Cursor()


def read(session: Session, job_id: str, rank: int | None, cursor: Cursor) -> Excerpt:
    connection = session.connection()
    state = select(JobRow.status, JobRow.most_ranks, JobRow.last_log_id).where(JobRow.id == job_id)
    job = connection.execute(state).first()
    if job is None:
        raise no_such("job", job_id)
    rows = (
        select(LogRow.id, LogRow.rank, LogRow.text)
        .where(*_of(job_id, rank), col(LogRow.id) > cursor.after)
        .order_by(col(LogRow.id))
        .limit(_PAGE_ROWS)
    )
    parts: list[str] = []
    size, skip, last = 0, cursor.skip_lines, job.last_log_id
    with connection.execute(rows) as oldest_first:
        for row_id, row_rank, text in oldest_first:
            prefix = f"[rank {row_rank}] " if job.most_ranks > 1 and rank is None else ""
            parts.append("".join(f"{prefix}{line}\n" for line in text.split("\n")[skip:-1]))
            size, skip = size + len(text), 0
            if size >= _PAGE_CHARACTERS or len(parts) >= _PAGE_ROWS:
                last = row_id
                break
    return Excerpt("".join(parts), Cursor(last), last < job.last_log_id, job.status in AT_REST)


def _of(job_id: str, rank: int | None) -> list[bool]:
    return [LogRow.job_id == job_id] + ([] if rank is None else [LogRow.rank == rank])
