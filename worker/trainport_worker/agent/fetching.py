"""Brings the files that a job or a worker call names onto this worker."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from trainport.images import ListedFile, changes_since
from trainport.manifest import LISTING_FILE
from trainport.protocol import Assignment, JobInputs, StoredDataset, StoredFile
from trainport_worker.agent.context import WorkerContext
from trainport_worker.agent.script_files import ScriptFiles
from trainport_worker.agent.transfers import OnTrouble
from trainport_worker.runtime.cache import RETRY_SECONDS
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import LocalDataset, LocalFiles, LocalScriptFiles

_CHANGES_SHOWN = 5


class Fetcher(ExitStack):
    """What it has fetched stays in the cache at least until it is closed."""

    def __init__(self, context: WorkerContext, on_trouble: OnTrouble | None = None) -> None:
        super().__init__()
        self._context = context
        self._on_trouble = on_trouble
        self.callback(context.cache.make_room)

    async def job_files(self, job: JobInputs, checkpoint: Sequence[Path] = ()) -> LocalFiles:
        # A ranking job also takes its users' earlier histories from the weights.
        needs_weights = not checkpoint or getattr(job.spec, "task", None) == "ranking"
        return LocalFiles(
            checkpoint=list(checkpoint),
            dataset=await self.dataset(job.dataset) if job.dataset else None,
            validation=await self.dataset(job.validation) if job.validation else None,
            weights=await self.file(job.weights) if job.weights and needs_weights else None,
            parent_metadata=await self.file(job.parent_metadata) if job.parent_metadata else None,
            bundles=await self.files(job.bundles),
            script=await self._script_files(job) if isinstance(job, Assignment) else None,
        )

    async def _script_files(self, assignment: Assignment) -> LocalScriptFiles | None:
        if (files := assignment.script_files) is None:
            return None
        context = self._context
        contents = context.scratch_dir / assignment.id / "contents"
        source = ScriptFiles(context.client, assignment.id, self._on_trouble)
        await source.fetch([*files.project, *files.inherited], contents)
        return LocalScriptFiles(
            project=files.project,
            inherited=files.inherited,
            contents=contents,
            upload_names=files.upload_names,
            datasets={key: await self.dataset(each) for key, each in files.datasets.items()},
            data_root=context.data_root,
        )

    async def files(self, files: dict[str, StoredFile]) -> dict[str, Path]:
        return {name: await self.file(file) for name, file in files.items()}

    async def file(self, file: StoredFile) -> Path:
        cache = self._context.cache
        if file.size_bytes > cache.limit_bytes:
            raise JobFailure(
                "dataset_unavailable",
                f"A file of {file.size_bytes:,} bytes does not fit this worker's --cache-limit of "
                f"{cache.limit_bytes:,}. Raise that, and then resume the job.",
            )
        while (entry := cache.claim(file.sha256)) is None:  # noqa: ASYNC110
            await asyncio.sleep(RETRY_SECONDS)
        self.callback(entry.close)
        if not entry.is_ready:
            await asyncio.to_thread(cache.make_room, file.size_bytes)
            await self._download(file, entry.partial)
            await asyncio.to_thread(entry.publish)
        return entry.path

    async def dataset(self, dataset: StoredDataset) -> LocalDataset:
        folder, files = None, await self.files(dataset.files)
        if dataset.path is not None:
            folder = await asyncio.to_thread(self._unchanged_folder, dataset, files[LISTING_FILE])
        return LocalDataset(manifest=dataset.manifest, files=files, folder=folder)

    async def once(self, file: StoredFile, scratch: Path) -> Path:
        """For one prediction, which is not worth a place in the cache."""
        await self._download(file, scratch / file.sha256)
        return scratch / file.sha256

    async def _download(self, file: StoredFile, path: Path) -> None:
        if not await self._context.client.download(file, path, self._on_trouble):
            raise JobFailure(
                "dataset_unavailable",
                "A file that the job needs is damaged or missing on the service. Check the "
                "service's disk, and upload it again.",
            )

    def _unchanged_folder(self, dataset: StoredDataset, listing: Path) -> Path:
        recorded = [ListedFile(*file) for file in json.loads(listing.read_bytes())]
        folder = self._context.find(dataset.path or "")
        if folder is None or not folder.is_dir():
            problem = "is not under this worker's --data-root. Mount it, and resume the job."
        elif changes := changes_since(recorded, folder):
            more = len(changes) - _CHANGES_SHOWN
            named = ", ".join(changes[:_CHANGES_SHOWN]) + f", and {more:,} more" * (more > 0)
            problem = (
                f"has changed since it was registered: {named}. Register it again, for a new job."
            )
        else:
            return folder
        raise JobFailure("dataset_unavailable", f"The folder {dataset.path!r} {problem}")
