"""Takes a dataset from `processing` to `ready` or `failed`, whether or not its sender waits."""

import asyncio
import logging
from contextlib import AsyncExitStack

from trainport.data_resources import DatasetError
from trainport.manifest import Manifest
from trainport.refusal import Refusal
from trainport.sources import Source
from trainport_service.data import data_root, importing, uploads
from trainport_service.errors import is_disk_full
from trainport_service.ingest import IngestRequest, run_ingest
from trainport_service.runtime import Runtime
from trainport_service.storage.bucket import BucketAway

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_TRIES = 1


async def read_file(request: IngestRequest) -> Manifest:
    try:
        return await run_ingest(request)
    except RuntimeError as error:
        logger.error("%s", error)
        raise Refusal(
            "file",
            "The reader failed on it; the service's log has the cause. Save it afresh, or in "
            "another format.",
        ) from error


def begin(
    service: Runtime,
    dataset_id: str,
    request: IngestRequest,
    held: AsyncExitStack,
    by_path: bool,
    remote: Source | None = None,
) -> None:
    """`held` has the dataset's place in the limiter and its scratch folder, and is closed here.

    `remote` is first fetched to the request's source.
    """

    async def read() -> None:
        try:
            async with held:
                if remote:
                    async with service.upload_limiter.fetchers:
                        await importing.fetch(remote, request.source)
                await _store(service, dataset_id, request, held.pop_all(), by_path)
        except Exception as error:
            await _record_failure(service, dataset_id, _explain(error))

    task = service.readings[dataset_id] = asyncio.create_task(read())
    task.add_done_callback(lambda _: service.readings.pop(dataset_id))


async def _store(
    service: Runtime, dataset_id: str, request: IngestRequest, held: AsyncExitStack, by_path: bool
) -> None:
    storage, source, stamp = service.store.storage, request.source, None
    async with held, service.upload_limiter.readers:
        if by_path and source.is_file():
            stamp = data_root.stamp(source)
        manifest = await read_file(request)
        if source.is_dir() and manifest.fingerprint is None:  # It held one table, now converted.
            stamp = await asyncio.to_thread(data_root.stamp, source)
        file_ids = await asyncio.to_thread(
            lambda: {name: storage.adopt(request.output / name) for name in manifest.files}
        )
    await service.record(
        list(file_ids.values()), uploads.complete_dataset, dataset_id, manifest, file_ids, stamp
    )


def _explain(error: Exception) -> DatasetError:
    if isinstance(error, Refusal):
        return DatasetError(code="invalid_data", message=error.message, field=error.field)
    if is_disk_full(error):
        message = "The service's disk is full. Free some space there, and send it again."
        return DatasetError(code="disk_full", message=message)
    if isinstance(error, BucketAway):
        return DatasetError(code="interrupted", message=error.detail)
    logger.error("could not read a dataset", exc_info=error)
    message = "A fault in the service stopped the reading; its log has the cause. Send it again."
    return DatasetError(code="interrupted", message=message)


async def _record_failure(service: Runtime, dataset_id: str, failure: DatasetError) -> None:
    while True:
        try:
            return await service.write(uploads.fail_dataset, dataset_id, failure)
        except Exception as error:
            if not is_disk_full(error):
                raise
        await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
