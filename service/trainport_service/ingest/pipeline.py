"""Finds a file's format by its content, has it read, and publishes the result."""

import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from trainport.files import publish, sha256_of
from trainport.manifest import Manifest, ManifestFile
from trainport.refusal import Refusal
from trainport_service.ingest.formats import (
    archive,
    compressed,
    delimited,
    excel,
    foreign,
    image,
    json_rows,
    npz,
    parquet,
)
from trainport_service.ingest.intake import Intake, Source, refusing_damage, shown
from trainport_service.ingest.limits import MAX_BYTES, MAX_MEMBERS, MAX_PACKING_DEPTH
from trainport_service.ingest.request import IngestRequest

_HEAD_BYTES = 8192


class Format(Protocol):
    """A module in `formats`."""

    def recognises(self, source: Source) -> bool: ...

    def read(self, source: Source, intake: Intake) -> Manifest | Path:
        """Write the stored form to `intake.stored`, or unpack and return the file inside."""


# The first that recognises a file reads it. Delimited text takes whatever is left.
FORMATS: tuple[Format, ...] = (
    excel,
    npz,
    archive,
    compressed,
    parquet,
    image,
    foreign,
    json_rows,
    delimited,
)


def ingest(request: IngestRequest, scratch: Path) -> Manifest:
    """Read in this process. `scratch` is a folder on the same disk as `request.output`."""
    if not (request.source.is_file() or request.source.is_dir()):
        raise Refusal("file", f"{shown(request.filename)} is not a file or folder. Check the path.")
    intake = Intake(request, scratch)
    try:
        manifest = read_any(request.source, intake)
    except PermissionError as error:
        raise Refusal(
            "file",
            f"The service may not read {shown(Path(error.filename or '').name)}. Give its account "
            "permission to.",
        ) from error
    files = {
        path.name: ManifestFile(sha256=sha256_of(path), size_bytes=path.stat().st_size)
        for path in sorted(intake.stored.iterdir())
    }
    for name in files:
        publish(intake.stored / name, request.output / name)
    return manifest.model_copy(update={"files": files, "warnings": intake.warnings()})


def read_any(path: Path, intake: Intake) -> Manifest:
    for _ in range(MAX_PACKING_DEPTH + 1):
        with ExitStack() as stack:
            source = _open(path, intake, stack)
            reader = next(reader for reader in FORMATS if reader.recognises(source))
            result = reader.read(source, intake)
        if isinstance(result, Manifest):
            return result
        path = result
    raise Refusal("file", f"It is packed more than {MAX_PACKING_DEPTH} times over. Unpack it.")


def _open(path: Path, intake: Intake, stack: ExitStack) -> Source:
    if path.is_dir():
        return Source(path, b"", None)
    if path.stat().st_size > MAX_BYTES:
        raise Refusal("file", f"It is larger than {MAX_BYTES // 2**30} GiB. Send a part of it.")
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        raise Refusal("file", "The file is empty. Export it again and check that it has content.")
    if not head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return Source(path, head, None)
    if archive.stated_members(path) > MAX_MEMBERS:
        raise archive.too_many_members()
    with refusing_damage("The zip file"):
        opened = stack.enter_context(zipfile.ZipFile(path))
    entries = opened.infolist()
    if len(entries) > MAX_MEMBERS:
        raise archive.too_many_members()
    if any(entry.flag_bits & 1 for entry in entries):
        raise Refusal("file", "The zip file has a password. Pack it again without one.")
    # zipfile gives no more of a member than its stated size, so the sum can be trusted.
    intake.check_unpacked(sum(entry.file_size for entry in entries))
    return Source(path, head, opened)
