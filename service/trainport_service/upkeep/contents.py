"""A backup's list of contents, and copying that is checked against it."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

from pydantic import AwareDatetime, BaseModel, ByteSize, Field, ValidationError

from trainport.files import atomic
from trainport_service.errors import CannotStart
from trainport_service.storage import BLOCK_BYTES

FORMAT = 1
_NAME = "backup.json"

# They become paths.
PlainName = Annotated[str, Field(pattern=r"^[\w-]{1,100}$")]


class Part(BaseModel):
    sha256: str
    size_bytes: int


class TablePart(Part):
    rows: int


class _Header(BaseModel):
    format: int


class Contents(_Header):
    version: str
    """Of Trainport."""
    schema_revision: str
    installation: PlainName
    taken_at: AwareDatetime
    tables: dict[PlainName, TablePart]
    files: dict[PlainName, Part]
    missing: list[str]
    """Files that the database knew of, and the service's disk had lost."""

    def summary(self) -> str:
        jobs, files = self.tables["jobs"].rows, len(self.files)
        size = ByteSize(sum(p.size_bytes for p in (*self.tables.values(), *self.files.values())))
        return (
            f"{jobs:,} job{'s' * (jobs != 1)} and {files:,} file{'s' * (files != 1)} "
            f"({size.human_readable(decimal=True, separator=' ')}), "
            f"as of {self.taken_at:%Y-%m-%d %H:%M:%S} UTC"
        )

    def write(self, folder: Path) -> None:
        with atomic(folder / _NAME) as partial:
            partial.write_text(self.model_dump_json(indent=1))


def read_contents(folder: Path) -> Contents:
    try:
        text = (folder / _NAME).read_bytes()
        if (found := _Header.model_validate_json(text).format) != FORMAT:
            raise CannotStart(f"{folder} has the backup format {found}. Upgrade Trainport.")
        return Contents.model_validate_json(text)
    except (FileNotFoundError, NotADirectoryError):
        raise CannotStart(
            f"{folder} has no {_NAME}: it is not a backup, or one that was never finished."
        ) from None
    except ValidationError:
        raise damaged(folder / _NAME) from None


def damaged(path: Path) -> CannotStart:
    return CannotStart(f"{path} is damaged or missing. Use another copy, or another backup.")


def copy(source: BinaryIO, target: Path) -> Part:
    digest = hashlib.sha256()
    with target.open("xb") as file:
        while block := source.read(BLOCK_BYTES):
            digest.update(block)
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        return Part(sha256=digest.hexdigest(), size_bytes=file.tell())


@contextmanager
def filling(folder: Path, advice: str) -> Iterator[None]:
    """For a folder that is new or empty. If the block fails, it is emptied again."""
    if folder.exists() and _entries(folder):
        raise CannotStart(f"{folder} is not empty. {advice}")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    # Of two programs that both found it empty, only one makes this, and only that one cleans up.
    (folder / "files").mkdir()
    try:
        yield
    except BaseException:
        for path in _entries(folder):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        if is_new:
            folder.rmdir()
        raise


def _entries(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != "lost+found"]
