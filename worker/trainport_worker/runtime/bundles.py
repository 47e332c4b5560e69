"""Unpacks a user's project, writing nothing outside the folder that it is given."""

import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from trainport_worker.runtime.errors import JobFailure, is_disk_full

MAX_FILES = 100_000
MAX_UNPACKED_BYTES = 8 * 2**30
_UTF8_FLAG = 0x800


@dataclass(frozen=True)
class _Member:
    name: str
    size_bytes: int
    is_executable: bool
    open: Callable[[], IO[bytes] | None]


@dataclass(frozen=True)
class Limits:
    subject: str = "The bundle"
    files: int = MAX_FILES
    size_bytes: int = MAX_UNPACKED_BYTES
    advice: str = "Leave data and outputs out of it."


def is_archive(path: Path) -> bool:
    """Not what `torch.save` writes, though that is a zip."""
    if not (tarfile.is_tarfile(path) or zipfile.is_zipfile(path)):
        return False
    first = next(_members(path), None)
    return first is not None and not first.name.endswith("/data.pkl")


def unpack(archive: Path, folder: Path, limits: Limits | None = None) -> None:
    """Only plain files are taken: a link could point anywhere."""
    limits = limits or Limits()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        _check_size(archive, limits)
        for member in _members(archive):
            _write(member, folder, limits.subject)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError) as error:
        if is_disk_full(error):
            raise
        raise _unreadable(error, limits.subject) from None
    except (RuntimeError, ValueError) as error:  # A password, a rare method, or a NUL in a name.
        raise _unreadable(error, limits.subject) from None


def project_root(folder: Path, has_entry: Callable[[Path], bool]) -> Path:
    """Archives are often made with one folder around the project."""
    inside = list(folder.iterdir())
    if not has_entry(folder) and len(inside) == 1 and inside[0].is_dir():
        return inside[0]
    return folder


def _check_size(archive: Path, limits: Limits) -> None:
    size_bytes = 0
    for count, member in enumerate(_members(archive), start=1):
        size_bytes += member.size_bytes
        if count > limits.files or size_bytes > limits.size_bytes:
            raise JobFailure(
                "user_code",
                f"{limits.subject} holds more than {limits.files:,} files or "
                f"{limits.size_bytes // 2**30} GiB. {limits.advice}",
            )


def _members(archive: Path) -> Iterator[_Member]:
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for entry in tar:
                if entry.isfile():
                    read = partial(tar.extractfile, entry)
                    yield _Member(entry.name, entry.size, bool(entry.mode & stat.S_IXUSR), read)
        return
    with zipfile.ZipFile(archive) as zipped:
        for info in zipped.infolist():
            mode, name = info.external_attr >> 16, _name_of(info)
            if not name.endswith("/") and not stat.S_ISLNK(mode):
                unzip = partial(zipped.open, info)
                yield _Member(name, info.file_size, bool(mode & stat.S_IXUSR), unzip)


def _name_of(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & _UTF8_FLAG:  # macOS writes UTF-8 without saying so.
        name = name.encode("cp437").decode(errors="surrogateescape")
    return name.replace("\\", "/")


def _write(member: _Member, folder: Path, subject: str) -> None:
    name = PurePosixPath(member.name)
    if name.is_absolute() or ".." in name.parts:
        raise JobFailure(
            "user_code",
            f"{subject} has the path {member.name!r}, which leads out of it. Pack it from inside "
            "its own folder.",
        )
    if "__MACOSX" in name.parts or name.name.startswith("._") or name.name == ".DS_Store":
        return
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    source = member.open()
    assert source is not None
    with source, path.open("wb") as file:
        shutil.copyfileobj(source, file)
    if member.is_executable:
        path.chmod(0o755)


def _unreadable(error: Exception, subject: str) -> JobFailure:
    message = f"{subject} cannot be unpacked ({error}). Send a whole zip or tar, with no password."
    return JobFailure("user_code", message)
