"""A job's small artifacts in one body, since a call costs far more than such a file.

It is a line of JSON with each name's SHA-256, and then a pack of the files.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, TypeAdapter

from trainport.protocol import ArtifactName, Sha256
from trainport.script_files import pack, unpack

MAX_FILES = 7
MAX_FILE_BYTES = 2**17
MAX_BYTES = 2**20
"""Also the most that nginx takes by default."""

_NAMES: TypeAdapter[dict[str, str]] = TypeAdapter(
    Annotated[dict[ArtifactName, Sha256], Field(min_length=1, max_length=MAX_FILES)]
)


def encode(files: Mapping[str, bytes]) -> bytes:
    names = {name: hashlib.sha256(file).hexdigest() for name, file in files.items()}
    return json.dumps(names).encode() + b"\n" + pack(set(files.values()))


def decode(body: bytes) -> tuple[dict[str, str], dict[str, bytes]]:
    """Each name's SHA-256, and the files by that. Raises `ValueError` unless they match."""
    line, _, packed = body.partition(b"\n")
    names, files = _NAMES.validate_json(line), unpack(packed)
    if files.keys() != set(names.values()):
        raise ValueError("the files are not those that are named")
    return names, files
