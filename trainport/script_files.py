"""How a script's many files travel between a worker and the service. A file goes by its SHA-256,
so what the job has stored once is not sent again.

    PUT  {assignment}/files             FileSet -> Contents: what is missing, or else it is stored
    PUT  {assignment}/files/pack        a pack of small files -> 204
    PUT  {assignment}/files/one         a file, whole or in pieces, ?sha256 -> 204
    POST {assignment}/files/pack        Contents -> a pack of those that the service has
    GET  {assignment}/files/{sha256}    one file

A pack is one file after another, each behind its size in 4 bytes. Every call is safe to repeat.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import Field

from trainport.protocol import MAX_SCRIPT_FILES, ArtifactName, ProjectFile, Sha256
from trainport.resources import Resource

SMALL_BYTES = 2**20
PACK_BYTES = 8 * 2**20
PACK_FILES = 500
MAX_FILE_SET_BYTES, MAX_FILE_SET_VALUES = 32 * 2**20, 50 * MAX_SCRIPT_FILES
UNFINISHED = "unfinished/"
_SIZE = struct.Struct(">I")


class FileSet(Resource):
    """What a script has written on one machine. It is stored whole or not at all."""

    outputs: Annotated[dict[ArtifactName, Sha256], Field(max_length=3 * MAX_SCRIPT_FILES)] = {}
    """Artifacts, each in place of any other of its name."""
    project: Annotated[list[ProjectFile], Field(max_length=3 * MAX_SCRIPT_FILES)] | None = None
    """From the first machine: its project folder, in place of the whole of the last version."""

    @property
    def contents(self) -> set[str]:
        return {*self.outputs.values(), *(file.sha256 for file in self.project or ())}


class Contents(Resource):
    """Some files."""

    sha256: Annotated[list[Sha256], Field(max_length=6 * MAX_SCRIPT_FILES)]
    """Their hashes."""


def in_packs(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Groups the small ones of these files."""
    group, room = list[str](), PACK_BYTES
    for sha256, size_bytes in sizes.items():
        if size_bytes > SMALL_BYTES:
            continue
        if len(group) == PACK_FILES or _SIZE.size + size_bytes > room:
            yield group
            group, room = [], PACK_BYTES
        group.append(sha256)
        room -= _SIZE.size + size_bytes
    if group:
        yield group


def pack(files: Iterable[bytes]) -> bytes:
    return b"".join(_SIZE.pack(len(file)) + file for file in files)


def unpack(packed: bytes) -> dict[str, bytes]:
    """By SHA-256. So a file that was damaged on the way is not among those that were meant."""
    files, start = {}, 0
    for _ in range(PACK_FILES):
        if start + _SIZE.size > len(packed):
            break
        (size_bytes,), start = _SIZE.unpack_from(packed, start), start + _SIZE.size
        file, start = packed[start : start + size_bytes], start + size_bytes
        files[hashlib.sha256(file).hexdigest()] = file
    return files


def beside(outputs: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """An artifact's name for each of a project's files. It is the file's own, unless an output has
    that, or one would be the other's folder. Then it lies under `project/`."""
    files: set[str] = set()
    folders: set[str] = set()

    def take(name: str) -> str:
        files.add(name)
        folders.update(_folders_of(name))
        return name

    def is_free(name: str) -> bool:
        return name not in files and name not in folders and files.isdisjoint(_folders_of(name))

    for name in outputs:
        take(name)
    names = list(names)
    chosen = {name: take(name) for name in names if is_free(name)}
    for name in (name for name in names if name not in chosen):
        homes = chain(["project"], (f"project-{number}" for number in count(2)))
        chosen[name] = take(next(filter(is_free, (f"{home}/{name}" for home in homes))))
    return chosen


def _folders_of(name: str) -> list[str]:
    parts = PurePosixPath(name).parts
    return ["/".join(parts[:end]) for end in range(1, len(parts))]
