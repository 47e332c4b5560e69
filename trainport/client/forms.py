"""Sending a file or a folder as a multipart form, a block at a time."""

import json
import secrets
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from trainport.client.base import StrPath
from trainport.client.folders import Entry, log_skipped, walk
from trainport.errors import TrainportError

BLOCK_BYTES = 2**20

OnProgress = Callable[[int, int], None]
"""Called with the bytes sent so far and the bytes in all."""


class Reading(TypedDict, total=False):
    """How to read a table, as `trainport.manifest.ReadOptions` describes."""

    header: bool | None
    columns: Sequence[str] | str | None
    delimiter: str | None
    encoding: str | None
    types: Mapping[str, str] | str | None
    decimal: Literal[".", ","] | None
    date_order: Literal["dmy", "mdy", "ymd"] | None
    missing: Sequence[str] | str | None
    skip_rows: int | None
    sheet: str | None


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, "", [], (), {})}


class Form:
    """A request's body that can be sent more than once. A folder goes as a tar, made on the way.

    httpx's own forms need a real file for a length, and take no notice if it changes.
    """

    def __init__(
        self, source: StrPath, fields: Mapping[str, Any], on_progress: OnProgress | None = None
    ) -> None:
        path = Path(source).expanduser()
        if not (path.is_file() or path.is_dir()):
            fault = "is not a file or a folder" if path.exists() else "does not exist"
            raise TrainportError("invalid_path", f"{path} {fault}. Check the path.")
        self._is_folder = path.is_dir()
        self._files = _files_in(path) if self._is_folder else [Entry.of(path, path.name)]
        self._boundary = secrets.token_hex(16)
        self._head = self._opening(
            given(fields), (path.resolve() if self._is_folder else path).name
        )
        self._on_progress = on_progress
        self.size = sum(len(p) if isinstance(p, bytes) else p.size for p in self._segments())

    def request(self) -> dict[str, Any]:
        kind = f"multipart/form-data; boundary={self._boundary}"
        headers = {"Content-Type": kind, "Content-Length": str(self.size)}
        return {"content": self._blocks(), "headers": headers}

    def _opening(self, fields: Mapping[str, Any], filename: str) -> bytes:
        part = f"--{self._boundary}\r\nContent-Disposition: form-data; name="
        lines = [f'{part}"{name}"\r\n\r\n{_as_text(value)}\r\n' for name, value in fields.items()]
        name = "".join(c if c.isprintable() and c not in '"\\' else "_" for c in filename)
        lines.append(f'{part}"file"; filename="{name}"\r\n\r\n')
        return "".join(lines).encode(errors="surrogateescape")

    def _segments(self) -> Iterator[bytes | Entry]:
        yield self._head
        if self._is_folder:
            for file in self._files:
                member = tarfile.TarInfo(file.name)
                member.size = file.size
                yield from (member.tobuf(), file, bytes(-file.size % tarfile.BLOCKSIZE))
            yield bytes(2 * tarfile.BLOCKSIZE)
        else:
            yield from self._files
        yield f"\r\n--{self._boundary}--\r\n".encode()

    def _blocks(self) -> Iterator[bytes]:
        sent, block = 0, bytearray()
        for segment in self._segments():
            for chunk in [segment] if isinstance(segment, bytes) else segment.read(BLOCK_BYTES):
                if len(block) >= BLOCK_BYTES:
                    yield bytes(block)
                    sent += len(block)
                    block.clear()
                    self._report(sent)
                block += chunk
        yield bytes(block)
        self._report(self.size)

    def _report(self, sent: int) -> None:
        if self._on_progress:
            self._on_progress(sent, self.size)


def _files_in(folder: Path) -> list[Entry]:
    skipped: list[str] = []
    files = list(walk(folder, lambda name, _: not name.rpartition("/")[2].startswith("."), skipped))
    log_skipped(skipped)
    if not files:
        detail = f"{folder} holds no files but hidden ones. Check the path."
        raise TrainportError("invalid_path", detail)
    return files


def _as_text(value: object) -> str:
    if isinstance(value, Mapping):
        return json.dumps(dict(value))
    if isinstance(value, Sequence) and not isinstance(value, str):
        return json.dumps([str(item) for item in value])
    return str(value)
