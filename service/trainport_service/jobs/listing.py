"""Finds the jobs of a list, in its order.

Filters and the order by age are answered from indexes. A search, and an order by name or loss,
read every job that passes the filters: those values lie inside documents, and neither database
folds the case of letters beyond ASCII.
"""

import unicodedata
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sqlalchemy import Connection, Row, Select
from sqlmodel import col, func, select

from trainport.job_order import JobOrder
from trainport.refusal import Refusal
from trainport.resources import JobStatus
from trainport_service.tables import JobRow, TagRow

_ROWS_PER_FETCH = 500
_PLACE_IN_QUEUE = func.row_number().over(
    partition_by=col(JobRow.owner), order_by=(col(JobRow.niceness), col(JobRow.id))
)


@dataclass(frozen=True)
class Listing:
    status: JobStatus | None = None
    ended: bool | None = None
    owner: str | None = None
    tag: str | None = None
    group_id: str | None = None
    q: str | None = None
    sort: JobOrder = "-created_at"
    after: str | None = None


def _folded(text: str) -> str:
    # Through upper case, and less the dot above, so that Turkish's four i's all match.
    return unicodedata.normalize("NFKC", text).upper().casefold().replace("i\u0307", "i")


def _name_in(spec: dict[str, Any]) -> str:
    return _folded(spec.get("name") or "")


# For each order that SQL cannot give: the document to read, and the value in it.
_SORTED_HERE: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "name": (JobRow.submitted_spec, lambda spec: _name_in(spec) or None),
    "loss": (JobRow.losses, lambda losses: losses[-1].loss if losses else None),
    "val_loss": (JobRow.best, lambda best: best and best.val_loss),
}


def job_ids(connection: Connection, listing: Listing, limit: int) -> list[str]:
    field, descending = listing.sort.removeprefix("-"), listing.sort.startswith("-")
    if field != "created_at":
        ids = iter(_sorted_ids(connection, listing, field, descending))
        if listing.after and listing.after not in ids:  # The test consumes the ids up to it.
            raise Refusal("after", "That job is no longer in this list. Read it from the start.")
        return list(islice(ids, limit))
    job_id, query = _filtered(listing)
    if listing.after:
        query = query.where(job_id < listing.after if descending else job_id > listing.after)
    query = query.order_by(job_id.desc() if descending else job_id)
    if not listing.q:
        return list(connection.scalars(query.limit(limit)))
    with closing(_search(connection, query, listing.q)) as rows:
        return [row[0] for row in islice(rows, limit)]


def _filtered(listing: Listing) -> tuple[Any, Select[Any]]:
    """The column of ids, and a query of it for the jobs that pass the filters."""
    wanted = [
        (col(JobRow.status), listing.status),
        (col(JobRow.owner), listing.owner),
        (col(JobRow.group_id), listing.group_id),
    ]
    conditions = [column == value for column, value in wanted if value is not None]
    if listing.ended is not None:
        finished_at = col(JobRow.finished_at)
        conditions.append(finished_at.is_not(None) if listing.ended else finished_at.is_(None))
    job_id = col(JobRow.id)
    if listing.tag is None:
        return job_id, select(job_id).where(*conditions)
    tagged_id, has_tag = col(TagRow.job_id), col(TagRow.tag) == listing.tag
    if listing.q or not listing.sort.endswith("created_at"):  # These read the jobs' own columns.
        return job_id, select(job_id).where(*conditions, tagged_id == job_id, has_tag)
    # Not a join, which the planner may begin from the far longer list of an owner's jobs.
    matches = select(job_id).where(job_id == tagged_id, *conditions).correlate(TagRow)
    return tagged_id, select(tagged_id).where(has_tag, matches.exists())


def _sorted_ids(
    connection: Connection, listing: Listing, field: str, descending: bool
) -> list[str]:
    job_id, query = _filtered(listing)
    if field == "queue":
        query = query.order_by(_PLACE_IN_QUEUE, job_id)
        return [row[0] for row in _search(connection, query, listing.q)]
    column, value_of = _SORTED_HERE[field]
    query = query.add_columns(column.label("document")).order_by(job_id.desc())
    values = {row[0]: value_of(row.document) for row in _search(connection, query, listing.q)}
    known = [each for each, value in values.items() if value is not None]
    unknown = [each for each, value in values.items() if value is None]
    return sorted(known, key=values.__getitem__, reverse=descending) + unknown


def _search(
    connection: Connection, query: Select[Any], text: str | None
) -> Generator[Row[Any], None, None]:
    """The rows of the jobs that have `text` in their id, the first column, or in their name."""
    wanted = _folded(text or "")
    if wanted:
        query = query.add_columns(col(JobRow.submitted_spec))
    with connection.execute(query, execution_options={"yield_per": _ROWS_PER_FETCH}) as rows:
        for row in rows:
            if wanted in row[0] or wanted in _name_in(row.submitted_spec):
                yield row
