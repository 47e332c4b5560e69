"""Refuses an uploaded file that cannot be what a job takes it for. It reads only the header."""

import tarfile
import zipfile
import zlib
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trainport.refusal import Refusal
from trainport_service.errors import quoted


def check_weights(field: str, path: Path, name: str) -> None:
    try:
        with safe_open(path, "numpy"):
            pass
    except (SafetensorError, OSError):
        raise Refusal(
            field,
            f"{quoted(name)} is not a whole safetensors file. A .pth is never unpickled here; "
            "convert it with safetensors.torch.save_file(torch.load('model.pth', "
            "weights_only=True), 'model.safetensors') and send that.",
        ) from None


def check_bundle(field: str, path: Path, name: str) -> None:
    if not zipfile.is_zipfile(path) and not _starts_as_tar(path):
        raise Refusal(
            field,
            f"{quoted(name)} is not a whole zip or tar. Pack the project's folder, as `trainport "
            "submit --bundle DIR` does, or give the text of a single file as `code`.",
        )


def _starts_as_tar(path: Path) -> bool:
    """Not `tarfile.is_tarfile`, which would read an extended header of any size into memory."""
    with path.open("rb") as file:
        start = file.read(2**16)
    if start.startswith((b"BZh", b"\xfd7zXZ")):
        return True
    try:
        if start.startswith(b"\x1f\x8b"):
            start = zlib.decompressobj(31).decompress(start, tarfile.BLOCKSIZE)
        tarfile.TarInfo.frombuf(start[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except (tarfile.TarError, zlib.error):
        return False
    return True
