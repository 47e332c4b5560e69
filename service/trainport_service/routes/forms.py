"""Receives a multipart form whose `file` goes straight to its place on disk.

Starlette's forms spool a file to the temporary folder first. They and python-multipart's
`FormParser` also keep a `file` in memory if it has no file name, as with `curl -F 'file=<PATH'`.
"""

import asyncio
import hashlib
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from fastapi import Request
from pydantic import BaseModel
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from trainport.refusal import Refusal, suggest
from trainport_service.errors import Rejection, quoted
from trainport_service.ingest.limits import MAX_BYTES
from trainport_service.storage import BLOCK_BYTES
from trainport_service.web.validation import dotted

MAX_OPTION_BYTES = 2**20
HOW_TO_SEND = "Send it as the multipart field `file`, as `curl -F file=@PATH` does."
_MAX_NAME_CHARACTERS = 200
_MAX_PATH_BYTES = 4096

# It would log what is wrong with a caller's body, which the caller is told instead.
logging.getLogger("python_multipart").setLevel(logging.ERROR)


@dataclass
class Form:
    filename: str | None = None
    """None if no file came."""
    sha256: str = ""
    fields: dict[str, Any] = field(default_factory=dict)


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def receive_form(request: Request, path: Path, options: type[BaseModel]) -> Form:
    """The fields may come before or after the file, and must be among those of `options`."""
    size = 0
    _check_size(int(request.headers.get("content-length", 0)))
    boundary = parse_options_header(request.headers["content-type"])[1].get(b"boundary")
    if not boundary:
        raise _malformed("its Content-Type has no boundary; let your HTTP library set that header")
    try:
        with path.open("wb") as file:
            parts = _Parts(boundary, file, list(options.model_fields))
            block = bytearray()
            async for chunk in request.stream():
                block += chunk
                size += len(chunk)
                _check_size(size)
                if len(block) >= BLOCK_BYTES:
                    await asyncio.to_thread(parts.parser.write, bytes(block))
                    block.clear()
            await asyncio.to_thread(parts.parser.write, bytes(block))
    except FormParserError as error:
        raise _malformed(str(error)) from None
    if not parts.is_complete:
        raise _malformed("it ends before its closing boundary")
    if parts.is_bare_text:
        await asyncio.to_thread(_refuse_a_path, path)
    parts.form.sha256 = parts.digest.hexdigest()
    return parts.form


def printable_name(name: str) -> str:
    """The last part of a path that a user gave, fit to be shown."""
    last = name.replace("\\", "/").rpartition("/")[2][-_MAX_NAME_CHARACTERS:]
    return "".join(c if c.isprintable() else " " for c in last).strip() or "unnamed"


def documented(
    form: type[BaseModel], json: type[BaseModel] | None = None, **examples: Any
) -> dict[str, Any]:
    """The OpenAPI body of a route that reads its own."""
    schema = form.model_json_schema()
    # In a form every option is text, and /docs would send a made-up value for any other type.
    fields = {
        name: {"type": "string", "default": "", "description": details["description"]}
        for name, details in schema["properties"].items()
        if name not in ("path", "url")
    }
    file = {"file": {"type": "string", "format": "binary", "description": "The file."}}
    form_schema = {"type": "object", "properties": file | fields, "required": ["file"]}
    content: dict[str, Any] = {"multipart/form-data": {"schema": form_schema}}
    if json:
        values = {name: {"value": value} for name, value in examples.items()}
        content["application/json"] = {"schema": json.model_json_schema(), "examples": values}
    return {"requestBody": {"required": True, "content": content}}


class _Parts:
    def __init__(self, boundary: bytes, file: BinaryIO, known: list[str]) -> None:
        self.form = Form()
        self.digest = hashlib.sha256()
        self.is_complete = False
        self.is_bare_text = False
        """Whether `file` came without a file's name."""
        self._file, self._known = file, known
        self._header, self._value = bytearray(), bytearray()
        self._disposition: dict[bytes, bytes] = {}
        self._name = ""
        self._option_bytes = 0
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": self._take,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def _end_header(self) -> None:
        self._count(len(self._header) + len(self._value))
        if self._header.lower() == b"content-disposition":
            self._disposition = parse_options_header(bytes(self._value))[1]
        self._header, self._value = bytearray(), bytearray()

    def _begin_part(self) -> None:
        disposition, self._disposition = self._disposition, {}
        if b"name" not in disposition:
            raise _malformed("a part has no name")
        name = self._name = disposition[b"name"].decode(errors="replace")
        if name == "file":
            if self.form.filename is not None:
                raise Refusal("file", "There are several. Send one, or a zip of them.")
            self.is_bare_text = b"filename" not in disposition
            filename = disposition.get(b"filename", b"")
            self.form.filename = printable_name(filename.decode(errors="replace"))
        elif name not in self._known:
            is_file = b"filename" in disposition
            advice = HOW_TO_SEND if is_file else suggest(name, ["file", *self._known])
            raise Refusal(dotted([name]), f"There is no such field. {advice}")

    def _take(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._file.write(content := memoryview(data)[start:end])
            self.digest.update(content)
        else:
            self._count(end - start)
            self._value += data[start:end]

    def _end_part(self) -> None:
        content, self._value = self._value, bytearray()
        if not content:  # A browser sends the fields that were left blank.
            return
        try:
            text = content.decode()
        except UnicodeDecodeError:
            raise Refusal(self._name, "This is not UTF-8. Send it as UTF-8.") from None
        if self._name in self.form.fields:
            raise Refusal(self._name, "This is given twice. Give it once; a list has commas.")
        self.form.fields[self._name] = text

    def _end(self) -> None:
        self.is_complete = True

    def _count(self, size: int) -> None:
        self._option_bytes += size
        if self._option_bytes > MAX_OPTION_BYTES:
            detail = (
                f"The fields other than `file` may have {MAX_OPTION_BYTES // 2**20} MiB in all."
            )
            raise Rejection(413, "too_large", f"{detail} Send less.")


def _refuse_a_path(path: Path) -> None:
    with path.open("rb") as file:
        text = file.read(_MAX_PATH_BYTES).decode(errors="replace")
    if 0 < path.stat().st_size < _MAX_PATH_BYTES and text.isprintable() and text[0] not in "[{":
        raise Refusal(
            "file",
            f"This is the text {quoted(text)} and not a file. With curl, put an @ before the "
            "path: -F file=@PATH.",
        )


def _check_size(size: int) -> None:
    if size > MAX_BYTES + MAX_OPTION_BYTES:
        detail = (
            f"A file may have at most {MAX_BYTES // 2**30} GiB. Send a part of it, or register a "
            "folder of images by its path."
        )
        raise Rejection(413, "too_large", detail)


def _malformed(cause: str) -> Rejection:
    detail = f"The body is not a whole multipart form: {cause}. Send it again."
    return Rejection(400, "invalid_form", detail)
