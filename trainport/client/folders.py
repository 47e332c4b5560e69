"""Listing the files below a folder, in the same order on every machine."""

import os
import stat
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from trainport.client.connection import log
from trainport.errors import TrainportError

MAX_DEPTH = 100
SKIPPED_SHOWN = 10
_UNIX = 3


class Entry(NamedTuple):
    path: Path
    name: str
    """Relative to the folder, with forward slashes."""
    size: int
    is_executable: bool

    @classmethod
    def of(cls, path: Path, name: str) -> Self:
        facts = path.stat()
        return cls(path, name, facts.st_size, bool(facts.st_mode & stat.S_IXUSR))

    def read(self, block_bytes: int) -> Iterator[bytes]:
        left = self.size
        with self.path.open("rb") as file:
            while left and (block := file.read(min(left, block_bytes))):
                left -= len(block)
                yield block
            if left or file.read(1):
                detail = f"{self.path} changed while it was read. Try again once it is saved."
                raise TrainportError("file_changed", detail)

    def add_to(self, archive: zipfile.ZipFile, block_bytes: int) -> None:
        """With only its name, content and executable bit, so that the zip's bytes repeat."""
        member = zipfile.ZipInfo(self.name)
        member.create_system, member.compress_type = _UNIX, archive.compression
        member.file_size = self.size
        member.external_attr = (stat.S_IFREG | (0o755 if self.is_executable else 0o644)) << 16
        with archive.open(member, "w") as packed:
            packed.writelines(self.read(block_bytes))


def walk(
    folder: Path, wanted: Callable[[str, bool], bool], skipped: list[str], *, confined: bool = False
) -> Iterator[Entry]:
    """The files for which, as for each folder above them, `wanted(name, is_folder)` holds.

    A link stands for what it leads to, which must lie inside if the walk is `confined`.
    Whatever is wanted and cannot be had is added to `skipped`, with the reason.
    """
    root = folder.resolve()

    def obstacle(item: os.DirEntry[str], real: Path, above: list[Path]) -> str | None:
        if item.is_symlink():
            if not os.path.exists(item):  # noqa: PTH110 (Path's own raises on some loops)
                return "a link that leads nowhere"
            if confined and not real.is_relative_to(root):
                return "a link that leads out of the folder"
            if any(parent.is_relative_to(real) for parent in above):
                return "a link to a folder that holds it"
        return None if item.is_file() or item.is_dir() else "not a plain file"

    def visit(prefix: str, above: list[Path]) -> Iterator[Entry]:
        if len(above) > MAX_DEPTH:
            detail = f"{folder} is nested more than {MAX_DEPTH} deep. Give a flatter folder."
            raise TrainportError("invalid_path", detail)
        with os.scandir(above[-1]) as listing:
            items = sorted(listing, key=lambda item: item.name)
        for item in items:
            name = prefix + item.name
            real = Path(os.path.realpath(item) if item.is_symlink() else item)
            is_folder = os.path.isdir(real)  # noqa: PTH112
            if not wanted(name, is_folder):
                continue
            if reason := obstacle(item, real, above):
                skipped.append(f"{name!r}, {reason}")
            elif is_folder:
                yield from visit(f"{name}/", [*above, real])
            else:
                yield Entry.of(real, name)

    return visit("", [root])


def log_skipped(skipped: list[str]) -> None:
    for note in skipped[:SKIPPED_SHOWN]:
        log.warning("Left out %s.", note)
    if len(skipped) > SKIPPED_SHOWN:
        log.warning("Left out %d more for such reasons.", len(skipped) - SKIPPED_SHOWN)
