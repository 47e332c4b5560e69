"""The folder of all stored files. A file is whole before the database hears of it."""

import asyncio
import hashlib
import logging
import re
import secrets
import shutil
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from trainport.files import partial_path, publish
from trainport_service.errors import Rejection
from trainport_service.upkeep import backup_hold

logger = logging.getLogger(__name__)

BLOCK_BYTES = 2**20
MIN_FREE_BYTES = 2**20


@dataclass(frozen=True)
class Upload:
    file_id: str
    sha256: str
    size_bytes: int


def folder_of(data_dir: Path, installation: str) -> Path:
    # A folder for each database, lest the sweep take the files of another one.
    return data_dir / "files" / installation


def installation_folders(data_dir: Path) -> list[Path]:
    """Not `lost+found` and the like."""
    return sorted((data_dir / "files").glob("[0-9a-f]" * 8))


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < MIN_FREE_BYTES


def is_file_id(name: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", name) is not None


class Storage:
    """Every upload gets a name of its own, so that removing one can never take another's file."""

    def __init__(self, data_dir: Path, installation: str) -> None:
        self._data_dir = data_dir
        self._folder = folder_of(data_dir, installation)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._held: deque[str] = deque()

    async def receive(self, chunks: AsyncIterable[bytes], sha256: str) -> Upload:
        path = self._folder / secrets.token_hex(16)
        partial, digest = partial_path(path), hashlib.sha256()

        def append(block: bytearray) -> None:
            digest.update(block)
            with partial.open("ab") as file:
                file.write(block)

        def complete(block: bytearray) -> Upload:
            append(block)
            if digest.hexdigest() != sha256:
                detail = f"The file hashes to {digest.hexdigest()}, not to `sha256`. Send it again."
                raise Rejection(400, "checksum_mismatch", detail)
            publish(partial, path)
            return Upload(path.name, sha256, path.stat().st_size)

        try:
            block = bytearray()
            async for chunk in chunks:
                block += chunk
                if len(block) >= BLOCK_BYTES:
                    await asyncio.to_thread(append, block)
                    block = bytearray()
            return await asyncio.to_thread(complete, block)
        except BaseException:
            self.remove([partial.name, path.name])
            raise

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        """An empty folder on the same disk, which is removed with all that is left in it."""
        folder = partial_path(self._folder / "scratch")
        folder.mkdir()
        try:
            yield folder
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def adopt(self, finished: Path) -> str:
        """Move a file in from a scratch folder, and return its id."""
        file_id = secrets.token_hex(16)
        publish(finished, self.path(file_id))
        return file_id

    def link(self, file_id: str, target: Path) -> None:
        """Give a file a second name in a scratch folder, under which it outlasts its removal."""
        try:
            target.hardlink_to(self.path(file_id))
        except OSError:  # Not every file system has links.
            with self.open(file_id) as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy)

    def path(self, file_id: str) -> Path:
        return self._folder / file_id

    def open(self, file_id: str) -> BinaryIO:
        try:
            return self.path(file_id).open("rb")
        except FileNotFoundError:
            detail = "The file was just replaced, or is gone from the service's disk. Try again."
            raise Rejection(404, "file_missing", detail) from None

    def remove(self, file_ids: Iterable[str]) -> None:
        """Those that a running backup may need are put off until `remove_held`."""
        file_ids = list(file_ids)
        held_until = backup_hold.held_until(self._data_dir) if file_ids else None
        for file_id in file_ids:
            path = self.path(file_id)
            try:
                if held_until is not None and path.stat().st_mtime <= held_until:
                    self._held.append(file_id)
                else:
                    path.unlink()
            except FileNotFoundError:
                pass
            except OSError as error:
                logger.warning("left a file for the next start to remove: %s", error)

    def remove_held(self) -> None:
        if self._held and backup_hold.held_until(self._data_dir) is None:
            self.remove([self._held.popleft() for _ in range(len(self._held))])

    def sweep(self, recorded: Collection[str]) -> set[str]:
        """Remove what a crash left behind, and return what is missing. Not during an upload."""
        found = set()
        for path in self._folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                found.add(path.name)
        self.remove(found.difference(recorded))
        return set(recorded) - found

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free
