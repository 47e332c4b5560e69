"""Lays out what a script reads: its own files, and its dataset in the forms that scripts know."""

import os
from pathlib import Path, PurePosixPath

import pyarrow.csv
import pyarrow.parquet

from trainport.manifest import IMAGES_FILE, INDEX_FILE, TABLE_FILE
from trainport.refusal import suggest
from trainport_worker.data.image_sets import fetch
from trainport_worker.runtime.bundles import project_root, unpack
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import LocalDataset, ScriptRequest

_SCRIPT_FILE = "script.py"


def lay_out_project(request: ScriptRequest) -> tuple[Path, list[str]]:
    """The script's folder, and the arguments that make Python run it."""
    script, folder = request.spec.script, request.scratch_dir.resolve() / "project"
    if not script.bundle:
        folder.mkdir()
        (folder / _SCRIPT_FILE).write_text(script.code or "", encoding="utf-8")
        return folder, [_SCRIPT_FILE]
    unpack(request.files.bundles[script.bundle], folder)
    entry = script.entrypoint or ""
    is_file, stem = entry.endswith(".py"), entry.replace(".", "/")
    modules = [f"{home}{stem}{end}" for home in ("", "src/") for end in (".py", "/__main__.py")]

    def has_entry(root: Path) -> bool:
        return any((root / name).is_file() for name in ([entry] if is_file else modules))

    root = project_root(folder, has_entry)
    if not has_entry(root):
        files = [str(path.relative_to(root)) for path in sorted(root.rglob("*.py"))]
        advice = suggest(entry, files) if files else "It has no Python file."
        raise JobFailure("user_code", f"The bundle has no entrypoint {entry!r}. {advice}")
    return root, [os.path.join(os.curdir, entry)] if is_file else ["-m", entry]  # noqa: PTH118


def lay_out_dataset(request: ScriptRequest) -> Path:
    named, upload = request.spec.dataset, request.files.dataset
    if named and named.name:
        for train in (True, False):
            fetch(named.name, request.datasets_dir, train=train)
        return request.datasets_dir
    if upload and upload.folder:
        return upload.folder
    folder = request.scratch_dir / "dataset"
    folder.mkdir()
    if upload and upload.manifest.kind == "images":
        names = _write_images(upload, folder)
        if TABLE_FILE in upload.files:
            with pyarrow.parquet.ParquetFile(upload.files[TABLE_FILE]) as file:
                table = file.read(use_threads=False).append_column("trainport_path", [names])
            pyarrow.parquet.write_table(table, folder / TABLE_FILE)
            _write_csv(folder / TABLE_FILE)
    elif upload:
        for name, path in upload.files.items():
            (folder / name).symlink_to(path.resolve())
        if upload.manifest.kind == "table":
            _write_csv(folder / TABLE_FILE)
    return folder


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
