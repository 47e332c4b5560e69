"""Takes a request for predictions from its body to its reply, for a job or an endpoint."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, aclosing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from trainport import link
from trainport.data_resources import Format, PredictFile, PredictOptions, PredictRows
from trainport.endpoints import VERSION_HEADER
from trainport.files import sha256_of
from trainport.manifest import Manifest, ManifestFile, ReadOptions
from trainport.metadata import ModelMetadata
from trainport.refusal import Refusal
from trainport_service.predictions.json_inputs import write_inputs
from trainport_service.predictions.reply import Reply, Row, check_options
from trainport_service.predictions.rows import read_rows
from trainport_service.routes.common import NO_SNIFFING, while_connected
from trainport_service.routes.forms import HOW_TO_SEND, is_form, receive_form
from trainport_service.routes.strict import read_json_body
from trainport_service.runtime import Runtime
from trainport_service.serving import placing, replicas, targets
from trainport_service.serving.links import Exchange
from trainport_service.serving.state import Target
from trainport_service.web import strict_json
from trainport_service.web.validation import validated
from trainport_service.worker_calls.asking import able_workers

MAX_JSON_BYTES = 16 * 2**20
MAX_JSON_VALUES = 2_000_000
_SMALL_TABLE_BYTES = 64 * 2**10
_SMALL_TENSOR_BYTES = 4 * 2**20
_SMALL_REPLY_BYTES = 64 * 2**10
_REPLY_BYTES_IN_MEMORY = 2**20


@dataclass
class _Asked:
    options: PredictOptions
    sent: list[Row] | None = None
    """For JSON inputs, each row's kept values."""
    source: Path | None = None
    """The file that is yet to be read, unless the rows are few."""
    filename: str = "inputs"
    manifest: Manifest | None = None
    contents: dict[str, bytes] = field(default_factory=dict)
    files: dict[str, ManifestFile] = field(default_factory=dict)
    """The stored form of many rows, beside `source`."""


async def answer(
    service: Runtime, request: Request, target: Target, keep: str | None, form: Format | None
) -> Response:
    query = {name: value for name, value in {"keep": keep, "format": form}.items() if value}
    async with AsyncExitStack() as held:
        held.enter_context(service.serving.admitted(target))
        if target.key not in service.serving.replicas:  # Before any rows are received.
            await able_workers(service, placing.needs_of(target))
        if is_form(request):
            asked = await _receive_file(service, request, query, target.metadata, held)
        else:
            asked = await _receive_json(service, request, query, target.metadata, held)
        target = targets.base_of(target) if asked.options.base else target
        result = await while_connected(request, _predict(service, target, asked))
    return _response(result, target, asked)


async def _place_for_file(service: Runtime, held: AsyncExitStack) -> Path:
    return await held.enter_async_context(service.store.storage.scratch()) / "upload"


async def _receive_file(
    service: Runtime,
    request: Request,
    query: dict[str, Any],
    metadata: ModelMetadata,
    held: AsyncExitStack,
) -> _Asked:
    held.enter_context(service.call_limiter.place())
    source = await _place_for_file(service, held)
    form = await receive_form(request, source, PredictFile)
    if form.filename is None:
        raise Refusal("file", f"This is required. {HOW_TO_SEND}")
    options = validated(PredictFile, query | form.fields)
    check_options(options, metadata)
    return _Asked(options, source=source, filename=form.filename)


async def _receive_json(
    service: Runtime,
    request: Request,
    query: dict[str, Any],
    metadata: ModelMetadata,
    held: AsyncExitStack,
) -> _Asked:
    # A table's cells are looked at in many ways, which past this size is for a child process.
    is_tensor = metadata.inputs.kind in ("arrays", "custom", "images")
    small = _SMALL_TENSOR_BYTES if is_tensor else _SMALL_TABLE_BYTES
    if int(request.headers.get("content-length", MAX_JSON_BYTES)) > _SMALL_TABLE_BYTES:
        held.enter_context(service.call_limiter.place())
    body = await read_json_body(request, MAX_JSON_BYTES, HOW_TO_SEND)
    source = await _place_for_file(service, held) if len(body) > small else None

    def read() -> _Asked:
        rows = validated(PredictRows, query | strict_json.parse(body, MAX_JSON_VALUES))
        check_options(rows, metadata)
        keep = set(rows.keep)
        sent = [
            {name: row[name] for name in keep.intersection(row)} if isinstance(row, dict) else {}
            for row in rows.inputs
        ]
        asked = _Asked(rows.model_copy(update={"inputs": []}), sent, source)
        if source:
            write_inputs(rows.inputs, metadata, source)
        else:
            # Here, as Arrow would slow every start of the service.
            from trainport_service.predictions.few_rows import convert

            asked.manifest, asked.contents = convert(rows.inputs, metadata, rows.keep)
        return asked

    async with service.call_limiter.readers if source else service.serving.readers:
        with _blaming_inputs():
            return await asyncio.to_thread(read)


async def _predict(service: Runtime, target: Target, asked: _Asked) -> IO[bytes]:
    """The worker's JSON Lines, at their end."""
    is_chat, source = target.metadata.inputs.kind == "chat", asked.source
    folder = str(service.settings.data_dir)
    result = SpooledTemporaryFile(_REPLY_BYTES_IN_MEMORY, dir=folder)  # noqa: SIM115

    def order(exchange: Exchange, model: int) -> link.Predict:
        result.truncate(result.seek(0))  # What a lost worker had sent.
        return link.Predict(
            id=exchange.id,
            model=model,
            manifest=asked.manifest,
            contents=asked.contents,
            files={
                name: exchange.offer(source.with_name(name), file.sha256, file.size_bytes)
                for name, file in asked.files.items()
                if source
            },
            keep=list(dict.fromkeys(asked.options.keep)),
            generation=asked.options.generation() if is_chat else None,
        )

    with ExitStack() as on_failure, _blaming_inputs() if asked.sent else nullcontext():
        on_failure.enter_context(result)
        if source:
            async with service.call_limiter.readers:
                await _read_file(source, asked, target.metadata)
        try:
            async with (
                replicas.in_time(),
                aclosing(replicas.ask(service, target, order)) as replies,
            ):
                async for reply in replies:
                    if isinstance(reply, link.Output):
                        result.write(reply.text.encode())
        except replicas.Blamed as fault:
            raise Refusal("file", str(fault)) from None
        on_failure.pop_all()
    return result


async def _read_file(source: Path, asked: _Asked, metadata: ModelMetadata) -> None:
    if asked.sent and metadata.inputs.kind == "custom":
        path = source.rename(source.with_name(link.JSON_ROWS_FILE))
        sha256 = await asyncio.to_thread(sha256_of, path)
        asked.files = {path.name: ManifestFile(sha256=sha256, size_bytes=path.stat().st_size)}
        return
    reading = asked.options if isinstance(asked.options, ReadOptions) else ReadOptions()
    asked.manifest = await read_rows(source, asked.filename, reading, metadata, asked.options.keep)
    asked.files = asked.manifest.files


@contextmanager
def _blaming_inputs() -> Iterator[None]:
    """They were read as a file, which their sender knows nothing of."""
    try:
        yield
    except Refusal as refusal:
        if refusal.field == "file":
            raise Refusal("inputs", refusal.message) from None
        raise


def _response(result: IO[bytes], target: Target, asked: _Asked) -> Response:
    version = target.endpoint.version if target.endpoint else None
    reply = Reply(target.metadata, asked.options.keep, asked.sent, version)
    headers = {VERSION_HEADER: str(version)} if version else {}
    is_small = result.tell() <= _SMALL_REPLY_BYTES
    result.seek(0)
    if asked.options.format == "csv":
        return StreamingResponse(reply.as_csv(result), 200, headers | NO_SNIFFING, "text/csv")
    if is_small:  # A stream takes a turn on a thread for each of its parts.
        return Response(b"".join(reply.as_json(result)), 200, headers, "application/json")
    return StreamingResponse(reply.as_json(result), 200, headers, "application/json")
