"""Writes an upload out in the forms that scripts know."""

import shutil
from pathlib import Path, PurePosixPath

import pyarrow.csv
import pyarrow.parquet

from trainport.manifest import IMAGES_FILE, INDEX_FILE, TABLE_FILE
from trainport_worker.runtime.messages import LocalDataset


def write_dataset(upload: LocalDataset, folder: Path) -> None:
    if upload.manifest.kind == "images":
        names = _write_images(upload, folder)
        if TABLE_FILE in upload.files:
            with pyarrow.parquet.ParquetFile(upload.files[TABLE_FILE]) as file:
                table = file.read(use_threads=False).append_column("trainport_path", [names])
            pyarrow.parquet.write_table(table, folder / TABLE_FILE)
            _write_csv(folder / TABLE_FILE)
        return
    for name, path in upload.files.items():
        shutil.copyfile(path, folder / name)  # A link would let it alter other jobs' data.
    if upload.manifest.kind == "table":
        _write_csv(folder / TABLE_FILE)


def _write_csv(parquet: Path) -> None:
    with (
        pyarrow.parquet.ParquetFile(parquet) as table,
        pyarrow.csv.CSVWriter(parquet.with_suffix(".csv"), table.schema_arrow) as writer,
    ):
        for batch in table.iter_batches(use_threads=False):
            writer.write_batch(batch)


def _write_images(upload: LocalDataset, folder: Path) -> list[str]:
    """As `ImageFolder` reads them. Files are numbered, since a class may have two of one name."""
    with pyarrow.parquet.ParquetFile(upload.files[INDEX_FILE]) as index:
        rows = index.read(use_threads=False).to_pylist()
    names = []
    with upload.files[IMAGES_FILE].open("rb") as images:
        for number, row in enumerate(rows):
            label = str(row["label"] or "images").replace("/", "_")
            home = folder / row["split"] / (label if label.strip(".") else f"_{label}")
            home.mkdir(parents=True, exist_ok=True)
            images.seek(row["offset"])
            name = f"{number:07}-{PurePosixPath(row['path']).name[-60:]}"
            (home / name).write_bytes(images.read(row["size"]))
            names.append(str((home / name).relative_to(folder)))
    return names
