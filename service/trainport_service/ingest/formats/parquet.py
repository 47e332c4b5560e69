"""Parquet. Its columns take the same way as text does, so a table means the same in any format."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainport.manifest import Manifest
from trainport.refusal import Refusal
from trainport_service.ingest.intake import Intake, Source, refusing_damage
from trainport_service.ingest.language.columns import may_be_nested
from trainport_service.ingest.language.messages import as_json
from trainport_service.ingest.limits import MAX_ROWS
from trainport_service.ingest.tables import as_trained
from trainport_service.ingest.tables.lists import MAX_ITEMS, as_cell
from trainport_service.ingest.tables.raw import (
    Block,
    RawTable,
    cleaned_block,
    column_names,
    text_array,
)
from trainport_service.ingest.tables.store import store_table

_BLOCK_BYTES = 64 * 2**20
_BLOCK_CELLS = 8_000_000


def recognises(source: Source) -> bool:
    # Text may begin with the same four letters, but no control character follows them there.
    return source.head.startswith((b"PAR1\x15", b"PAR1\x16"))


def read(source: Source, intake: Intake) -> Manifest:
    lists: dict[str, None] = {}
    labels: set[str] = set()
    blocks = _blocks(source, lists, labels, intake)
    table = RawTable(blocks, place="row", typed=True, list_columns=lists, label_columns=labels)
    return store_table(table, intake)


def _blocks(
    source: Source, lists: dict[str, None], labels: set[str], intake: Intake
) -> Iterator[Block]:
    with (
        refusing_damage("The Parquet file"),
        pq.ParquetFile(source.path, buffer_size=2**16, pre_buffer=False) as file,
    ):
        facts = file.metadata
        if facts.num_rows > MAX_ROWS:
            raise Refusal("file", f"It has more than {MAX_ROWS:,} rows. Send a part of them.")
        size = sum(facts.row_group(each).total_byte_size for each in range(facts.num_row_groups))
        rows = min(
            _BLOCK_CELLS // max(1, facts.num_columns), _BLOCK_BYTES * facts.num_rows // max(1, size)
        )
        names, first_row = None, 1
        for batch in file.iter_batches(max(1, rows), use_threads=False):
            table = pa.Table.from_batches([batch])
            nested = {
                name: _as_json(column)
                for name, column in zip(table.column_names, table.columns, strict=True)
                if pa.types.is_nested(column.type) and may_be_nested(name, intake)
            }
            while any(pa.types.is_struct(kind) for kind in table.schema.types):
                table = table.flatten()
            names = names or column_names(table.column_names, intake)
            cells = {}
            for name, column in zip(names, table.columns, strict=True):
                if (text := _as_text(column.combine_chunks())) is not None:
                    is_plain = as_trained.is_number(name, intake) and _is_fraction(column.type)
                    cells[name] = as_trained.with_plain_point(text) if is_plain else text
                elif _may_be_labels(name, column, intake):
                    cells[name] = _as_labels(column)
                    labels.add(name)
                    if cells[name].null_count > column.null_count:
                        lists[name] = None
                else:
                    lists[name] = None
            yield cleaned_block(np.arange(first_row, first_row + len(table)), cells, nested)
            first_row += len(table)


def _may_be_labels(name: str, column: pa.ChunkedArray, intake: Intake) -> bool:
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType)
    if not is_list or intake.predicting or may_be_nested(name.partition(".")[0], intake):
        return False
    kind = column.type.value_type
    is_word = pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string())
    return is_word and (pc.min(pc.list_value_length(column)).as_py() or 0) <= MAX_ITEMS


def _as_labels(column: pa.ChunkedArray) -> pa.Array:
    rows = column.cast(pa.large_list(pa.large_string())).to_pylist()
    return text_array([None if row is None else as_cell([*filter(None, row)]) for row in rows])


def _as_json(column: pa.ChunkedArray) -> pa.Array:
    values = column.to_pylist(maps_as_pydicts="strict")
    return text_array([None if each is None else as_json(_without_nulls(each)) for each in values])


def _without_nulls(value: Any) -> Any:
    """A struct has the fields of all rows, so each tool would have the parameters of all others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _is_fraction(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _as_text(column: pa.Array) -> pa.Array | None:
    if pa.types.is_timestamp(column.type):
        # Dropping the zone leaves UTC.
        text = pc.cast(column, pa.timestamp("us"), safe=False).cast(pa.string())
        return pc.binary_join_element_wise(text, "Z", "") if column.type.tz else text
    try:
        return column.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
