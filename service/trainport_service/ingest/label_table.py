"""The table that comes with an archive of images, with a row for each of them."""

import re
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from trainport.images import IMAGE_NAME
from trainport.manifest import TABLE_FILE, Column, Manifest
from trainport.refusal import Refusal
from trainport_service.ingest.image_names import ImageNames, Match
from trainport_service.ingest.intake import Intake, listed, refusing_damage, shown
from trainport_service.ingest.members import Member
from trainport_service.ingest.tables.profile import profile_column, within_budget

_TABLE_NAME = re.compile(r"(?i)\.(csv|tsv|jsonl|ndjson|parquet|xlsx)(\.(gz|bz2|xz|zst))?$")
_MAYBE_A_TABLE = re.compile(r"(?i)\.(txt|json|tab|dat|xls|ods)$")  # The last two get advice.
_TEMPLATE = re.compile(r"(?i)(^|/)sample[\W_]?submission[^/]*$")
_NAMES_IMAGES = re.compile(r"(?i)file|path|image|img|photo|picture|(^|[\W_])(id|name)$")
_ROWS_TO_CHOOSE_BY = 2000
_MATCHES_TO_CHOOSE_BY = 10


@dataclass(frozen=True)
class LabelTable:
    path: str
    cells: pa.Table
    columns: list[Column]
    name_column: str
    rows: dict[Member, int]
    """The row of each image that has one."""

    def store(self, images: list[Member], intake: Intake) -> list[Column]:
        """With a row for each of these, in their order, and nulls for one that has none."""
        cells = self.cells.take(pa.array(map(self.rows.get, images), pa.int64()))
        pq.write_table(cells, intake.stored / TABLE_FILE, write_statistics=False)
        columns = []
        for old in self.columns:
            is_id = old.identifier or old.name == self.name_column
            new = profile_column(old.name, old.type, [cells[old.name]])
            kept = {"spelling": old.spelling, "lists": old.lists, "identifier": is_id}
            columns.append(new.model_copy(update=kept))
        return within_budget(columns)


def read_label_table(
    others: list[Member], images: list[Member], intake: Intake
) -> LabelTable | None:
    """None if no file may be a table."""
    others = [member for member in others if not _TEMPLATE.search(member.path)]
    tables = [member for member in others if _TABLE_NAME.search(member.path)]
    tables = tables or [member for member in others if _MAYBE_A_TABLE.search(member.path)]
    if not tables:
        return None
    if len(tables) > 1:
        raise Refusal(
            "file",
            f"Beside the images there are several tables: {listed(each.path for each in tables)}. "
            "Keep one, with a row for each image.",
        )
    table, names = tables[0], ImageNames([image.path for image in images], tables[0].path)
    with refusing_damage(shown(table.path)), table.open() as packed:
        unpacked = intake.unpack(packed)
    manifest, cells, reading = _read(unpacked, table.path, intake, intake.options.header)
    is_row = any(names.find(name) for name in cells.column_names)
    if is_row and intake.options.header is None and not intake.options.columns:
        manifest, cells, reading = _read(unpacked, table.path, intake, header=False)
    intake.adopt_warnings(reading)
    column = _name_column(cells, names, table.path, images, intake)
    rows = _rows_of_images(cells, column, names, images, intake)
    return LabelTable(table.path, cells, manifest.columns, column, rows)


def _read(
    file: Path, name: str, intake: Intake, header: bool | None
) -> tuple[Manifest, pa.Table, Intake]:
    from trainport_service.ingest.pipeline import read_any  # It imports the archive's reader.

    reading = intake.for_member(header=header)
    try:
        manifest = read_any(file, reading)
    except Refusal as refusal:
        raise Refusal(refusal.field, f"In {shown(name)}: {refusal.message}") from refusal
    if manifest.kind != "table":
        raise Refusal("file", f"{shown(name)} holds {manifest.kind}. Put a table in its place.")
    with pq.ParquetFile(reading.stored / TABLE_FILE) as stored:
        cells = stored.read(use_threads=False)
    return manifest, cells.select([column.name for column in manifest.columns]), reading


def _name_column(
    cells: pa.Table, names: ImageNames, table: str, images: list[Member], intake: Intake
) -> str:
    # The table may be that of a much larger set, and then a sample has too few of these images.
    for step in dict.fromkeys([-(-len(cells) // _ROWS_TO_CHOOSE_BY), 1]):
        sample = cells.take(list(range(0, len(cells), step))).to_pydict()
        named = {
            column: len({match.images[0] for match in map(names.find, set(values)) if match})
            for column, values in sample.items()
        }
        if (most := max(named.values())) >= _MATCHES_TO_CHOOSE_BY:
            break
    if not most:
        raise Refusal(
            "file",
            f"No column of {shown(table)} names the images, such as {shown(images[0].path)}. Add "
            "one with each image's file name, or put each class in a folder of its own.",
        )

    def promise(column: str) -> tuple[bool, bool, int]:
        has_extensions = any(IMAGE_NAME.search(str(value)) for value in sample[column])
        return has_extensions, bool(_NAMES_IMAGES.search(column)), named[column]

    # Row numbers and labels fit some images too, where those are numbered.
    chosen, *rivals = sorted((c for c in named if 2 * named[c] > most), key=promise, reverse=True)
    if rivals := [rival for rival in rivals if promise(rival)[:2] == promise(chosen)[:2]]:
        intake.warn(
            "image_column",
            f"Each row's image is taken from the column {shown(chosen)}, though {listed(rivals)} "
            "names images too. If that is wrong, remove the first.",
        )
    return str(chosen)


def _rows_of_images(
    cells: pa.Table, column: str, names: ImageNames, images: list[Member], intake: Intake
) -> dict[Member, int]:
    values, best = cells[column].to_pylist(), dict[int, tuple[Match, int]]()
    matches = [names.find(value) for value in values]
    for row, match in enumerate(matches):
        if match and match.images[1:]:
            raise Refusal(
                "file",
                f"{shown(str(values[row]))} in the column {shown(column)} fits several images: "
                f"{listed(images[image].path for image in match.images)}. Write it with its "
                "folder and its extension.",
            )
        if match and match.closeness > best.setdefault(match.images[0], (match, row))[0].closeness:
            best[match.images[0]] = match, row
    for row, match in enumerate(matches):
        name = shown(str(values[row])) if values[row] is not None else f"row {row + 1:,}"
        closest, first = best[match.images[0]] if match else (None, row)
        if not match or match != closest:
            intake.warn("rows_without_image", "Left out rows whose image is not there", name)
        elif first != row and not cells.slice(row, 1).equals(cells.slice(first, 1)):
            raise Refusal(
                "file",
                f"The image {name} has several rows, which differ. Keep one. For several labels, "
                "write them in one cell, as red|big, and set `task` to multilabel.",
            )
    return {images[image]: row for image, (_, row) in best.items()}
