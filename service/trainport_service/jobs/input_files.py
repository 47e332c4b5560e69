"""Refuses an uploaded file that cannot be what a job takes it for. It reads only the header."""

import io
import tarfile
import tempfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import BinaryIO

from safetensors import SafetensorError, safe_open

from trainport.refusal import Refusal, suggest
from trainport_service.errors import quoted

_MAX_HEADER_BYTES = 100_000_000  # Of safetensors.
_MAX_LISTING_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Uses:
    as_weights: bool
    as_bundle: bool


def uses_of(file: BinaryIO) -> Uses:
    start = file.read(2**16)
    return Uses(_is_safetensors(file, start), _starts_as_tar(start) or zipfile.is_zipfile(file))


def check_weights(field: str, uses: Uses, name: str) -> None:
    if not uses.as_weights:
        raise Refusal(
            field,
            f"{quoted(name)} is not a whole safetensors file. A .pth is never unpickled here; "
            "convert it with safetensors.torch.save_file(torch.load('model.pth', "
            "weights_only=True), 'model.safetensors') and send that.",
        )


def check_bundle(field: str, uses: Uses, name: str) -> None:
    if not uses.as_bundle:
        raise Refusal(
            field,
            f"{quoted(name)} is not a whole zip or tar. Pack the project's folder, as `trainport "
            "submit --bundle DIR` does, or give the text of a single file as `code`.",
        )


def check_archive(field: str, uses: Uses, name: str) -> None:
    if not uses.as_bundle:
        detail = f"{quoted(name)} is not a whole zip or tar. Pack it again, and send that."
        raise Refusal(field, detail)


def folders_of(file: BinaryIO) -> frozenset[str] | None:
    """Those of a zip whose listing is quick to read. Of any other archive, a worker tells."""
    size_bytes = file.seek(0, io.SEEK_END)
    file.seek(max(0, size_bytes - _MAX_LISTING_BYTES))
    try:
        # The listing is at the end. Without the rest, it passes for a zip with negative offsets.
        with zipfile.ZipFile(io.BytesIO(file.read())) as archive:
            names = [name.replace("\\", "/") for name in archive.namelist()]
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return None
    file.seek(0)
    if _starts_as_tar(file.read(2**16)):  # It may end with a zip.
        return None
    homes = {name.rpartition("/")[0] for name in names}
    paths = [PurePosixPath(home[:500]) for home in homes]
    return frozenset(str(folder) for path in paths for folder in (path, *path.parents))


def check_workdir(workdir: str, folders: frozenset[str] | None) -> None:
    if folders is None or not workdir.isascii():  # Zips disagree on how to spell other names.
        return
    # An archive may have one folder around the project.
    if workdir not in folders and all(each.partition("/")[2] != workdir for each in folders):
        known = sorted(folders - {"."})[:1000]
        advice = suggest(workdir, known) if known else "It has no folders, so remove this."
        raise Refusal("script.workdir", f"The bundle has no folder {quoted(workdir)}. {advice}")


def _is_safetensors(file: BinaryIO, start: bytes) -> bool:
    header_bytes = int.from_bytes(start[:8], "little")
    if header_bytes > _MAX_HEADER_BYTES:
        return False
    # The library wants a path, and the file may be in a bucket. It gets the header and a hole.
    with tempfile.NamedTemporaryFile() as outline:
        outline.write(start + file.read(header_bytes))
        outline.truncate(file.seek(0, io.SEEK_END))
        try:
            with safe_open(outline.name, "numpy"):
                return True
        except (SafetensorError, OSError):
            return False


def _starts_as_tar(start: bytes) -> bool:
    """Not `tarfile.is_tarfile`, which would read an extended header of any size into memory."""
    if start.startswith((b"BZh", b"\xfd7zXZ")):
        return True
    try:
        if start.startswith(b"\x1f\x8b"):
            start = zlib.decompressobj(31).decompress(start, tarfile.BLOCKSIZE)
        tarfile.TarInfo.frombuf(start[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except (tarfile.TarError, zlib.error):
        return False
    return True
