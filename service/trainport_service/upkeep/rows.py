"""Tables to files and back. It goes by the tables that it finds, so any schema will do."""

import gzip
import json
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, DateTime, MetaData, Table

from trainport.files import atomic, sha256_of
from trainport_service.upkeep.contents import TablePart

_ROWS_AT_ONCE = 200


def tables_in(connection: Connection) -> list[Table]:
    found = MetaData()
    found.reflect(connection)
    return [table for table in found.sorted_tables if table.name != "alembic_version"]


def path_of(backup: Path, table_name: str) -> Path:
    return backup / "tables" / f"{table_name}.gz"


def dump(connection: Connection, table: Table, path: Path) -> TablePart:
    count = 0
    query = table.select().execution_options(yield_per=_ROWS_AT_ONCE)
    with atomic(path) as partial, gzip.open(partial, "wt", compresslevel=1) as file:
        print(json.dumps(table.columns.keys()), file=file)
        with connection.execute(query) as rows:
            for row in rows:
                print(json.dumps(tuple(row), default=_time_as_text), file=file)
                count += 1
    return TablePart(sha256=sha256_of(path), size_bytes=path.stat().st_size, rows=count)


def load(connection: Connection, table: Table, path: Path) -> None:
    times = [column.name for column in table.columns if isinstance(column.type, DateTime)]
    with gzip.open(path, "rt") as file:
        names = json.loads(next(file))

        def parse(line: str) -> dict[str, Any]:
            row = dict(zip(names, json.loads(line), strict=True))
            return row | {name: datetime.fromisoformat(row[name]) for name in times if row[name]}

        while batch := [parse(line) for line in islice(file, _ROWS_AT_ONCE)]:
            connection.execute(table.insert(), batch)


def _time_as_text(value: datetime) -> str:
    """SQLite keeps times in UTC, without saying so."""
    return (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)).isoformat()
