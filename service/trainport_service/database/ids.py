"""Ids that sort by age."""

import secrets
from functools import cache
from typing import Any

from sqlmodel import func, select

from trainport_service.database.change import Change
from trainport_service.tables import DatasetRow, JobRow, UserFileRow

Table = type[JobRow | DatasetRow | UserFileRow]


def next_id(change: Change, table: Table, prefix: str) -> str:
    newest = change.newest_ids.get(prefix) or change.session.connection().scalar(_newest(table))
    change.newest_ids[prefix] = id_after(change, newest, prefix)
    return change.newest_ids[prefix]


def id_after(change: Change, newest: str | None, prefix: str) -> str:
    """The time in microseconds, but always past the newest id, even if the clock was set back."""
    floor = int(newest[-20:-6], 16) + 1 if newest else 0
    return f"{prefix}_{max(floor, int(change.now.timestamp() * 1e6)):014x}{secrets.token_hex(3)}"


@cache
def _newest(table: Table) -> Any:
    return select(func.max(table.id))
