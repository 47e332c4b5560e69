"""Users' own data."""

import asyncio
from contextlib import AsyncExitStack, suppress
from pathlib import Path as FilePath
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from trainport.data_resources import Dataset, DatasetRequest
from trainport.manifest import ReadOptions
from trainport.refusal import Refusal
from trainport.resources import Page
from trainport_service.access import Caller
from trainport_service.data import data_root, importing, reading, uploads
from trainport_service.data.limiter import MAX_UNDER_WAY
from trainport_service.database.pages import page
from trainport_service.errors import Rejection
from trainport_service.ingest import IngestRequest
from trainport_service.routes.common import (
    UPLOAD_REFUSALS,
    IdempotencyKey,
    Limit,
    Service,
    refusals,
    wait_query,
)
from trainport_service.routes.forms import (
    HOW_TO_SEND,
    documented,
    is_form,
    printable_name,
    receive_form,
)
from trainport_service.routes.strict import MAX_JSON_BYTES, StrictRoute, read_json_body
from trainport_service.runtime import Runtime
from trainport_service.web import strict_json
from trainport_service.web.validation import validated

router = APIRouter(prefix="/v1/datasets", tags=["Data"], route_class=StrictRoute)

DatasetId = Annotated[str, Path(description="The dataset's id.")]
Wait = Annotated[float, wait_query("the dataset is ready or has failed")]

_NO_SUCH_DATASET = refusals({404: "`not_found`: there is no such dataset."})


@router.post(
    "",
    status_code=201,
    response_description="The dataset is ready. `Location` has its path.",
    responses={202: {"model": Dataset, "description": "It is still `processing`."}}
    | UPLOAD_REFUSALS
    | refusals(
        {
            403: "`source_not_allowed`: no --allow-source of the service has this `url`.",
            422: "`invalid_request`: the data or an option is at fault. Nothing was kept. Or "
            "`idempotency_key_reused`.",
            429: f"`busy`: {MAX_UNDER_WAY} datasets are being received or read.",
        }
    ),
    openapi_extra=documented(
        DatasetRequest,
        DatasetRequest,
        folder={"path": "photos/birds"},
        imported={"url": "s3://lab-data/sales/2024.parquet"},
        table={"path": "sales/2024.csv", "name": "sales", "types": {"zip": "category"}},
    ),
)
async def create_dataset(
    service: Service,
    caller: Caller,
    request: Request,
    response: Response,
    wait: Wait = 30,
    key: IdempotencyKey = None,
) -> Dataset:
    """Upload a `file`, name a `path` under the service's `--data-root`, or import a `url`.

    It may be a table (CSV, TSV, xlsx, Parquet, JSON Lines), a zip, tar or folder of class folders
    of images, or an `.npz` of `x` and `y`. The reply says what was understood. A folder of images
    is read in place, and its jobs go to the workers that have it under their own `--data-root`.
    """
    async with AsyncExitStack() as stack:
        stack.enter_context(service.upload_limiter.place())
        folder = await stack.enter_async_context(service.store.storage.scratch())
        sent, path, url, work = await _receive(service, request, folder, caller.owner, key)
        remote = importing.permitted(service.settings, url) if url else None
        dataset_id, is_new = await service.write(uploads.add_dataset, sent, path, url)
        if is_new:
            reading.begin(service, dataset_id, work, stack.pop_all(), path is not None, remote)
    dataset = await _show(service, dataset_id, wait)
    if error := dataset.error:
        with suppress(Rejection):  # A repeat of this request may have been first.
            await service.write(uploads.delete_dataset, dataset_id)
        if error.code == "disk_full":
            raise Rejection(507, error.code, error.message)
        raise Refusal(dataset.field_at_fault, error.message)
    response.status_code = 201 if dataset.status == "ready" else 202
    response.headers["Location"] = f"{router.prefix}/{dataset_id}"
    return dataset


@router.get("")
async def list_datasets(
    service: Service,
    after: Annotated[
        str | None,
        Query(pattern="^ds_[0-9a-f]{20}$", description="Only those older than this dataset."),
    ] = None,
    limit: Limit = 100,
) -> Page[Dataset]:
    """The datasets, newest first."""
    return page(await service.read(uploads.datasets, after, limit + 1), limit)


@router.get("/{dataset_id}", responses=_NO_SUCH_DATASET)
async def get_dataset(service: Service, dataset_id: DatasetId, wait: Wait = 0) -> Dataset:
    """How a dataset stands, and what was understood of it."""
    return await _show(service, dataset_id, wait)


@router.delete(
    "/{dataset_id}",
    status_code=204,
    responses=_NO_SUCH_DATASET | refusals({409: "`in_use`: a job that has not ended uses it."}),
)
async def delete_dataset(service: Service, caller: Caller, dataset_id: DatasetId) -> None:
    """Remove a dataset, or stop reading it. Nothing under the data root is touched.

    Its jobs keep their models and can predict, but can no longer be resumed.
    """
    caller.require_owner((await service.read(uploads.dataset, dataset_id)).owner, dataset_id)
    await service.write(uploads.delete_dataset, dataset_id)
    if task := service.readings.get(dataset_id):
        task.cancel()
        await asyncio.wait([task])


async def _receive(
    service: Runtime, request: Request, folder: FilePath, owner: str, key: str | None
) -> tuple[uploads.Sent, str | None, str | None, IngestRequest]:
    """What was sent, its path below the data root or its URL, and what there is to read."""
    source, filename, sha256, path = folder / "upload", None, "", None
    if is_form(request):
        form = await receive_form(request, source, DatasetRequest)
        filename, sha256, fields = form.filename, form.sha256, form.fields
    else:
        fields = strict_json.parse(await read_json_body(request, MAX_JSON_BYTES, HOW_TO_SEND))
    asked = validated(DatasetRequest, fields)
    if asked.path and filename:
        raise Refusal("path", "A dataset has a `file` or a `path`. Remove one of them.")
    if asked.url and (asked.path or filename):
        raise Refusal("url", "A dataset has a `file`, a `path` or a `url`. Give only one.")
    if asked.url:
        filename = printable_name(asked.url.removesuffix("/"))
    elif asked.path:
        source, path = await asyncio.to_thread(data_root.locate, service.data_root, asked.path)
        filename = printable_name(source.name)
    elif not filename:
        raise Refusal("file", f"This is required, or else a `path` or a `url`. {HOW_TO_SEND}")
    options = ReadOptions.model_validate(asked.model_dump(include=set(ReadOptions.model_fields)))
    work = IngestRequest(source=source, filename=filename, output=folder, options=options)
    return uploads.Sent.of(owner, key, asked, filename, sha256), path, asked.url, work


async def _show(service: Runtime, dataset_id: str, wait: float) -> Dataset:
    return await service.long_poll(
        ("status", dataset_id),
        wait,
        lambda: service.read(uploads.dataset, dataset_id),
        until=lambda dataset: dataset.status != "processing",
    )
