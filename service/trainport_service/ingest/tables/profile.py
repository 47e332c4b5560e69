"""Describes the stored columns for the manifest."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainport.labels import near_twins
from trainport.manifest import MAX_COUNTED_VALUES, Column, ColumnType
from trainport.spec import MAX_CLASSES
from trainport_service.ingest.intake import Intake, shown
from trainport_service.ingest.tables.raw import RawTable

_CHUNK_BYTES = 2**20
_MAX_COUNTED_BYTES = 64 * 2**20
_MAX_LISTED_BYTES = 2**18
_MAX_LISTED_BYTES_IN_ALL = 2**20
_ALWAYS_LISTED_BYTES = 400
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|idx|uuid|guid|key|编号|序号)|^(index|row|no\.?|nr\.?|#|row_?(id|num(ber)?))"
    r"|^unnamed: 0|^__index_level_0__)$|[a-z](Id|ID)$|(?i:^id[\W_])"
)
_MIN_ROWS_TO_TELL = 20
# Ids are still ids with a missing value here and a repeated row there.
_NEARLY_ALL = 0.95


def profile_table(
    path: Path, types: dict[str, ColumnType], table: RawTable, intake: Intake
) -> list[Column]:
    columns = []
    with pq.ParquetFile(path) as file:
        for index, (name, kind) in enumerate(types.items()):
            chunks = _chunks(file, index)
            is_index = index == 0 and name in table.unnamed and len(table.unnamed) < len(types)
            columns.append(profile_column(name, kind, chunks, unnamed_index=is_index))
    for column in columns:
        _warn_of_near_twins(column, intake)
    return within_budget(columns)


def _chunks(file: pq.ParquetFile, column: int) -> Iterator[pa.ChunkedArray]:
    """The row groups of a wide table are short, and counting each alone would take longest."""
    parts, size = [], 0
    for group in range(file.num_row_groups):
        # By position: a name with a dot would be taken for a path into a nested column.
        part = file.reader.read_row_group(group, [column], use_threads=False).column(0)
        parts += part.chunks
        size += part.nbytes
        if size >= _CHUNK_BYTES or group == file.num_row_groups - 1:
            yield pa.chunked_array(parts, part.type)
            parts, size = [], 0


def profile_column(
    name: str, kind: ColumnType, chunks: Iterable[pa.Array], *, unnamed_index: bool = False
) -> Column:
    tally = None
    missing = 0
    complete = True
    for chunk in chunks:
        missing += chunk.null_count
        if tally and (len(tally) >= MAX_COUNTED_VALUES or tally.nbytes > _MAX_COUNTED_BYTES):
            complete = False
        else:
            tally = _counted(chunk, tally)
    assert tally is not None
    whole = pa.types.is_integer(tally["value"].type)
    column = Column(name=name, type=kind, missing=missing, distinct=len(tally), whole=whole)
    update: dict[str, object] = {"identifier": _is_identifier(column, tally, unnamed_index)}
    listable = (whole or kind in ("category", "text")) and complete
    if listable and len(tally) <= MAX_CLASSES and tally["value"].nbytes <= _MAX_LISTED_BYTES:
        tally = tally.sort_by("value")
        update |= {"values": tally["value"].to_pylist(), "counts": tally["count"].to_pylist()}
    return column.model_copy(update=update)


def _counted(chunk: pa.Array, earlier: pa.Table | None) -> pa.Table:
    """Each value with its count, in the order of first appearance."""
    counts = pc.value_counts(chunk.drop_null())
    tally = pa.table({"value": counts.field("values"), "count": counts.field("counts")})
    if earlier is None:
        return tally
    groups = pa.concat_tables([earlier, tally]).group_by("value", use_threads=False)
    summed = groups.aggregate([("count", "sum")])
    return pa.table({"value": summed["value"], "count": summed["count_sum"]})


def _is_identifier(column: Column, tally: pa.Table, unnamed_index: bool) -> bool:
    if not (column.whole or column.type == "category") or len(tally) < 2:
        return False
    filled = pc.sum(tally["count"]).as_py()
    if len(tally) < _NEARLY_ALL * filled:
        return False
    if unnamed_index or _ID_NAME.search(column.name):
        return True
    if len(tally) < _MIN_ROWS_TO_TELL:
        return False
    if not column.whole:
        return True
    low, high = (each.as_py() for each in pc.min_max(tally["value"]).values())
    is_run = len(tally) >= _NEARLY_ALL * (high - low + 1)
    # A short run from elsewhere is more likely years or ages.
    return bool(is_run and (low in (0, 1) or len(tally) > 200))


def _warn_of_near_twins(column: Column, intake: Intake) -> None:
    if column.type != "category" or column.identifier:
        return
    for one, other in near_twins(column.values or ()):
        summary = "Categories that differ only in case, width or a full stop were kept apart"
        example = f"{shown(one)} and {shown(other)} in {shown(column.name)}"
        intake.warn("similar_categories", summary, example)


def within_budget(columns: list[Column]) -> list[Column]:
    """Keep the manifest small by listing the values of the columns that have the fewest."""
    sizes = {each.name: sum(len(str(value)) + 8 for value in each.values or ()) for each in columns}
    unlisted, total = set(), 0
    for name in sorted(sizes, key=sizes.__getitem__):
        total += sizes[name]
        if total > _MAX_LISTED_BYTES_IN_ALL and sizes[name] > _ALWAYS_LISTED_BYTES:
            unlisted.add(name)
    without = {"values": None, "counts": None}
    return [each.model_copy(update=without) if each.name in unlisted else each for each in columns]
