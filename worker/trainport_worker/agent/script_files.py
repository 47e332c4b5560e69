"""Moves a script's many files: `trainport.script_files` says how."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from pathlib import Path
from typing import TypeVar

from trainport.protocol import NamedFile, StoredFile
from trainport.script_files import SMALL_BYTES, Contents, FileSet, in_packs, pack, unpack
from trainport_worker.agent.client import ServiceClient
from trainport_worker.agent.replies import Refused
from trainport_worker.agent.transfers import OnTrouble, under_way
from trainport_worker.runtime.errors import JobFailure

_AT_ONCE = 3
_ROUNDS = 4

Item = TypeVar("Item")


class ScriptFiles:
    def __init__(
        self, client: ServiceClient, assignment_id: str, on_trouble: OnTrouble | None
    ) -> None:
        self._client = client
        self._url = f"/v1/workers/assignments/{assignment_id}/files"
        self._on_trouble = on_trouble

    async def store(self, files: FileSet, source_of: Callable[[str], Path | None]) -> None:
        """Sends only the contents that the service lacks."""
        body = files.model_dump_json(exclude_defaults=True).encode()
        for _ in range(_ROUNDS):
            reply = await self._client.exchange("PUT", self._url, body, self._on_trouble)
            if not (missing := Contents.model_validate_json(reply).sha256):
                return
            await self._send({sha256: path for sha256 in missing if (path := source_of(sha256))})
        raise Refused("the script's files changed while they were sent")

    async def fetch(self, files: Collection[NamedFile], folder: Path) -> None:
        """Each content once, named by its SHA-256."""
        sizes = {file.sha256: file.size_bytes for file in files}
        whole: set[str] = set()

        def save(packed: bytes) -> None:
            for sha256, content in unpack(packed).items():
                (folder / sha256).write_bytes(content)
                whole.add(sha256)

        async def fetch_pack(group: list[str]) -> None:
            body = Contents(sha256=group).model_dump_json().encode()
            packed = await self._client.exchange(
                "POST", f"{self._url}/pack", body, self._on_trouble, gives_up=False
            )
            await asyncio.to_thread(save, packed)

        async def fetch_one(sha256: str) -> None:
            file = StoredFile(url=f"{self._url}/{sha256}", sha256=sha256, size_bytes=sizes[sha256])
            if await self._client.download(file, folder / sha256, self._on_trouble):
                whole.add(sha256)

        await asyncio.to_thread(folder.mkdir)
        await _for_each(fetch_pack, list(in_packs(sizes)))
        await _for_each(fetch_one, sizes.keys() - whole)
        if damaged := [file.name for file in files if file.sha256 not in whole]:
            raise JobFailure(
                "dataset_unavailable",
                f"{len(damaged):,} of the job's files, such as {damaged[0]!r}, are damaged or "
                "missing on the service. Check its disk or bucket, or submit a new job with the "
                "other files in script.inputs.",
            )

    async def _send(self, paths: Mapping[str, Path]) -> None:
        sizes = await asyncio.to_thread(lambda: {k: p.stat().st_size for k, p in paths.items()})

        async def send_pack(group: list[str]) -> None:
            packed = await asyncio.to_thread(pack, (paths[each].read_bytes() for each in group))
            await self._client.exchange("PUT", f"{self._url}/pack", packed, self._on_trouble)

        async def send_one(sha256: str) -> None:
            await self._client.upload(f"{self._url}/one", paths[sha256], self._on_trouble)

        await _for_each(send_pack, list(in_packs(sizes)))
        await _for_each(send_one, [each for each in sizes if sizes[each] > SMALL_BYTES])


async def _for_each(work: Callable[[Item], Awaitable[None]], items: Collection[Item]) -> None:
    waiting = iter(items)

    async def take_turns() -> None:
        for item in waiting:
            await work(item)

    async with under_way() as tasks:
        tasks.extend(asyncio.create_task(take_turns()) for _ in range(_AT_ONCE))
