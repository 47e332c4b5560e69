"""Using a job's model."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from trainport.data_resources import Format, PredictFile, Prediction, PredictOptions, PredictRows
from trainport.files import sha256_of
from trainport.manifest import Manifest, ReadOptions
from trainport.metadata import ModelMetadata
from trainport.refusal import Refusal
from trainport.resources import Page
from trainport_service.access import CodePermit
from trainport_service.access.code import CODE_REFUSAL
from trainport_service.predictions.json_inputs import write_inputs
from trainport_service.predictions.reply import Reply, Row, check_options
from trainport_service.predictions.rows import read_rows
from trainport_service.routes.common import (
    CALL_REFUSALS,
    NO_SNIFFING,
    NO_SUCH_JOB,
    UPLOAD_REFUSALS,
    JobId,
    Service,
    refusals,
    while_connected,
)
from trainport_service.routes.forms import HOW_TO_SEND, documented, is_form, receive_form
from trainport_service.routes.strict import StrictRoute, read_json_body
from trainport_service.runtime import Runtime
from trainport_service.storage import Upload
from trainport_service.web import strict_json
from trainport_service.web.validation import validated
from trainport_service.worker_calls import trained

MAX_JSON_BYTES = 16 * 2**20
MAX_JSON_VALUES = 2_000_000

router = APIRouter(tags=["Results"], route_class=StrictRoute)


@dataclass(frozen=True)
class _Asked:
    options: PredictOptions
    filename: str = "inputs"
    reading: ReadOptions = field(default_factory=ReadOptions)
    sent: list[Row] | None = None


@router.post(
    "/v1/jobs/{job_id}/predict",
    response_model=Page[Prediction],
    response_description="One for each row, in order. Images from a file also have `file`.",
    responses={200: {"content": {"text/csv": {}}}}
    | NO_SUCH_JOB
    | CODE_REFUSAL
    | UPLOAD_REFUSALS
    | CALL_REFUSALS
    | refusals({422: "`invalid_request`: the rows do not fit the model."}),
    openapi_extra=documented(
        PredictFile,
        PredictRows,
        table={"inputs": [{"id": 7, "island": "Dream", "mass": 3800}], "keep": ["id"]},
        text={"inputs": ["A fine film.", "Two hours too long."]},
        chat={"inputs": [{"messages": [{"role": "user", "content": "Hi"}]}], "max_tokens": 64},
        arrays={"inputs": [[0.1, -1.2, 0.3, 0, 0, 0, 0, 0, 0, 1]]},
    ),
)
async def predict(
    service: Service,
    permit: CodePermit,
    request: Request,
    job_id: JobId,
    keep: Annotated[
        str | None, Query(description="Columns to copy next to each prediction, comma-separated.")
    ] = None,
    form: Annotated[
        Format | None, Query(alias="format", description="The reply's format; by default JSON.")
    ] = None,
) -> Response:
    """Predict with `model.safetensors` and exactly the training's preprocessing.

    Send JSON `inputs` (up to 16 MiB), or a `file`: a table, an image, an archive of images, or an
    `.npz` with `x`. A worker computes the answer on its CPU, even while its devices are busy.
    A language model writes an answer to each of up to 1,000 prompts.
    """
    query = {name: value for name, value in {"keep": keep, "format": form}.items() if value}
    await permit.check_job(job_id)
    with service.call_limiter.place():
        async with trained.opened(service, job_id, "predict") as model:
            source = model.folder / "upload"
            asked = await _receive(service, request, query, model.metadata, source)
            check_options(asked.options, model.metadata)
            return await while_connected(request, _answer(service, model, source, asked))


async def _receive(
    service: Runtime, request: Request, query: dict[str, Any], metadata: ModelMetadata, source: Path
) -> _Asked:
    if is_form(request):
        form = await receive_form(request, source, PredictFile)
        if form.filename is None:
            raise Refusal("file", f"This is required. {HOW_TO_SEND}")
        options = validated(PredictFile, query | form.fields)
        return _Asked(options, form.filename, options)
    body = await read_json_body(request, MAX_JSON_BYTES, HOW_TO_SEND)

    def write() -> _Asked:
        rows = validated(PredictRows, query | strict_json.parse(body, MAX_JSON_VALUES))
        write_inputs(rows.inputs, metadata, source)
        keep = set(rows.keep)
        sent = [
            {name: row[name] for name in keep.intersection(row)} if isinstance(row, dict) else {}
            for row in rows.inputs
        ]
        return _Asked(rows.model_copy(update={"inputs": []}), sent=sent)

    async with service.call_limiter.readers:
        return await asyncio.to_thread(write)


async def _read(source: Path, asked: _Asked, metadata: ModelMetadata) -> Manifest | Upload:
    if asked.sent is not None and metadata.inputs.kind == "custom":
        return Upload(source.name, sha256_of(source), source.stat().st_size)
    return await read_rows(source, asked.filename, asked.reading, metadata, asked.options.keep)


async def _answer(
    service: Runtime, model: trained.TrainedModel, source: Path, asked: _Asked
) -> Response:
    storage, keep = service.store.storage, asked.options.keep
    generation = asked.options.generation() if model.metadata.inputs.kind == "chat" else None
    try:
        async with service.call_limiter.readers:
            rows = await _read(source, asked, model.metadata)
        result = await trained.run_call(service, model, rows, list(dict.fromkeys(keep)), generation)
    except Refusal as refusal:
        if refusal.field == "file" and asked.sent is not None:
            raise Refusal("inputs", refusal.message) from None
        raise
    file = storage.open(result.file_id)
    storage.remove([result.file_id])
    reply = Reply(model.metadata, keep, asked.sent)
    if asked.options.format == "csv":
        return StreamingResponse(reply.as_csv(file), media_type="text/csv", headers=NO_SNIFFING)
    return StreamingResponse(reply.as_json(file), media_type="application/json")
