"""All stored files. A file is whole before the database hears of it.

They lie in a folder, or else in a bucket. Then the folder holds only those on their way there, and
those that are read once and never recorded. Nothing that the writer calls waits for the bucket.
"""

import asyncio
import hashlib
import logging
import re
import secrets
import shutil
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from trainport.files import partial_path, publish, sync_to_disk
from trainport_service.errors import Rejection
from trainport_service.storage.bucket import THREADS, Bucket, BucketAway
from trainport_service.upkeep import backup_hold

logger = logging.getLogger(__name__)

BLOCK_BYTES = 2**20
MIN_FREE_BYTES = 2**20
_DELETIONS_AT_ONCE = 200
_SMALL_FILES_AT_ONCE = 8

Result = TypeVar("Result")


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


def checksum_mismatch(found: str) -> Rejection:
    detail = f"The file hashes to {found}, not to `sha256`. Send it again."
    return Rejection(400, "checksum_mismatch", detail)


async def spool(chunks: AsyncIterable[bytes], write: Callable[[bytearray], None]) -> None:
    """Give `write` one block after another, at least one, in a thread and while the next comes."""
    loop, block = asyncio.get_running_loop(), bytearray()
    writing: asyncio.Future[None] | None = None
    try:
        async for chunk in chunks:
            block += chunk
            if len(block) >= BLOCK_BYTES:
                if writing:
                    await asyncio.shield(writing)
                writing, block = loop.run_in_executor(None, write, block), bytearray()
        if writing:
            await asyncio.shield(writing)
        await asyncio.shield(writing := loop.run_in_executor(None, write, block))
    except BaseException:
        if writing:  # Or it could make the file again after the caller has removed it.
            await asyncio.gather(writing, return_exceptions=True)
        raise


class Unexamined(Exception):
    """A read of the database needs a look into the bucket. It is run again after `look`."""

    def __init__(self, look: Callable[[], None]) -> None:
        self.look = look


class Storage:
    """Every upload gets a name of its own, so that removing one can never take another's file."""

    def __init__(self, data_dir: Path, installation: str, bucket: Bucket | None = None) -> None:
        self.bucket = bucket
        self._data_dir = data_dir
        self._folder = folder_of(data_dir, installation)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._held: deque[str] = deque()
        self._doomed: deque[str] = deque()
        """To be deleted from the bucket."""
        self._links: dict[Path, str] = {}
        self._findings: dict[str, dict[object, Any]] = {}
        self._threads = ThreadPoolExecutor(THREADS, "storage")

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """For what may wait for the bucket, in threads that nothing else needs."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def close(self) -> None:
        if self.bucket:
            self.bucket.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def receive(self, chunks: AsyncIterable[bytes], sha256: str) -> Upload:
        path = self._folder / secrets.token_hex(16)
        partial, digest = partial_path(path), hashlib.sha256()

        def append(block: bytearray) -> None:
            digest.update(block)
            with partial.open("ab") as file:
                file.write(block)

        def complete() -> Upload:
            if digest.hexdigest() != sha256:
                raise checksum_mismatch(digest.hexdigest())
            publish(partial, path)
            return Upload(path.name, sha256, path.stat().st_size)

        try:
            await spool(chunks, append)
            return await asyncio.to_thread(complete)
        except BaseException:
            self.remove([partial.name, path.name])
            raise

    async def receive_small(self, files: Mapping[str, bytes]) -> list[Upload]:
        """By their SHA-256. They go straight to where recorded files lie, side by side."""
        uploads = [Upload(secrets.token_hex(16), key, len(file)) for key, file in files.items()]

        def put(upload: Upload) -> None:
            if self.bucket:
                self.bucket.put_small(upload.file_id, files[upload.sha256])
            else:  # Under its own name, which nothing knows until it is recorded.
                self.path(upload.file_id).write_bytes(files[upload.sha256])

        try:
            await self._for_each(put, uploads)
            if not self.bucket:  # Only now, so that the disk can write them out together.
                paths = [*(self.path(upload.file_id) for upload in uploads), self._folder]
                await self._for_each(sync_to_disk, paths)
        except BaseException:
            self.remove(upload.file_id for upload in uploads)
            raise
        return uploads

    async def read_small(self, file_ids: list[str]) -> list[bytes]:
        """Those that are still there, in any order."""
        files = []

        def read(file_id: str) -> None:
            with suppress(FileNotFoundError):
                bucket, path = self.bucket, self.path(file_id)
                files.append(bucket.read_small(file_id) if bucket else path.read_bytes())

        await self._for_each(read, file_ids)
        return files

    async def _for_each(self, work: Callable[[Result], None], items: list[Result]) -> None:
        """A failure is raised only once no thread is at work any more."""

        def do_share(first: int) -> None:
            for item in items[first::_SMALL_FILES_AT_ONCE]:
                work(item)

        shares = (self.call(do_share, first) for first in range(_SMALL_FILES_AT_ONCE))
        for outcome in await asyncio.gather(*shares, return_exceptions=True):
            if outcome:
                raise outcome

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        """An empty folder on the same disk, which is removed with all that is left in it."""
        folder = partial_path(self._folder / "scratch")
        folder.mkdir()
        try:
            yield folder
        finally:
            for link in list(self._links):
                if link.is_relative_to(folder):
                    del self._links[link]
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def adopt(self, finished: Path) -> str:
        """Move a file in from a scratch folder, and return its id."""
        file_id = secrets.token_hex(16)
        publish(finished, self.path(file_id))
        return file_id

    async def keep(self, file_ids: Iterable[str]) -> None:
        """Bring new files to where recorded ones lie. `Runtime.record` does this."""

        def send(bucket: Bucket, path: Path) -> None:
            try:
                with path.open("rb") as file:
                    bucket.put(path.name, file)
            finally:
                path.unlink()

        if self.bucket:
            for path in filter(Path.exists, map(self.path, file_ids)):
                await self.call(send, self.bucket, path)

    def link(self, file_id: str, target: Path) -> None:
        """Give a file a second name in a scratch folder, under which it outlasts its removal.

        Nothing is fetched from a bucket for this: `linked` gives the id again.
        """
        if self.bucket:
            self._links[target] = file_id
            return
        try:
            target.hardlink_to(self.path(file_id))
        except OSError:  # Not every file system has links.
            with self.open(file_id) as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy)

    def linked(self, target: Path) -> str | None:
        """The file in the bucket that `link` gave this name."""
        return self._links.get(target)

    def path(self, file_id: str) -> Path:
        """Of a file that is not recorded. One that is may be in the bucket: use `open`."""
        return self._folder / file_id

    def open(self, file_id: str) -> BinaryIO:
        """For a recorded file, this and reading may wait for the bucket: use `call`."""
        with suppress(FileNotFoundError):
            return self.path(file_id).open("rb")
        if self.bucket:
            with suppress(FileNotFoundError):
                return self.bucket.open(file_id)
        detail = "The file was just replaced, or is gone from the service's storage. Try again."
        raise Rejection(404, "file_missing", detail)

    def examined(self, file_id: str, examine: Callable[[BinaryIO], Result]) -> Result | None:
        """For use inside `Runtime.read`. None if the file is gone."""

        def look() -> Result | None:
            try:
                with self.open(file_id) as file:
                    return examine(file)
            except Rejection as rejection:
                if rejection.status != 404:
                    raise
            return None

        if not self.bucket:
            return look()
        if examine not in (findings := self._findings.setdefault(file_id, {})):
            raise Unexamined(lambda: findings.update({examine: look()}))
        return cast(Result | None, findings[examine])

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
                if self.bucket and is_file_id(file_id):
                    self._doomed.append(file_id)
            except OSError as error:
                logger.warning("left a file for the next start to remove: %s", error)

    def remove_held(self) -> None:
        if self._held and backup_hold.held_until(self._data_dir) is None:
            self.remove([self._held.popleft() for _ in range(len(self._held))])

    def remove_from_bucket(self) -> None:
        """Blocks. What cannot be deleted now is tried again at the next call."""
        for _ in range(0, len(self._doomed), _DELETIONS_AT_ONCE):
            batch = {
                self._doomed.popleft() for _ in range(min(len(self._doomed), _DELETIONS_AT_ONCE))
            }
            try:
                due = batch.difference(list(self._links.values()))
                if self.bucket and due and backup_hold.held_until(self._data_dir) is None:
                    self.bucket.delete(due)
                    batch -= due
                    for file_id in due:
                        self._findings.pop(file_id, None)
            except BucketAway:
                return
            finally:
                self._doomed.extend(batch)

    def sweep(self, recorded: Collection[str]) -> set[str]:
        """Remove what a crash left behind, and return what is missing. Not during an upload."""
        found = set()
        for path in self._folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                found.add(path.name)
        self.remove(found.difference(recorded))
        if self.bucket:
            found = self.bucket.whole_names()
            strays = (found | self.bucket.unfinished_names()).difference(recorded)
            self._doomed.extend(filter(is_file_id, strays))
        return set(recorded) - found

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free
