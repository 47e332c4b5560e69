"""Refuses an uploaded file that cannot be what a job takes it for. It reads only the header."""

import io
import tarfile
import tempfile
import zipfile
import zlib
from dataclasses import dataclass
from typing import BinaryIO

from safetensors import SafetensorError, safe_open

from trainport.refusal import Refusal
from trainport_service.errors import quoted

_MAX_HEADER_BYTES = 100_000_000  # Of safetensors.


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
