"""Large files on their way in from workers, piece by piece: see `trainport.transfers`.

They are known only in memory. After a restart the sweep removes their pieces, and they begin again.
"""

import asyncio
import errno
import hashlib
import math
import os
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Collection

from trainport.files import PARTIAL_SUFFIX, publish
from trainport.spec import MAX_DEVICES
from trainport.transfers import MAX_PIECES, PIECE_BYTES, TransferPlan, TransferRequest
from trainport_service.errors import Rejection, is_disk_full
from trainport_service.storage import Storage, Upload, checksum_mismatch, spool
from trainport_service.storage.bucket import Bucket

IDLE_SECONDS = 3600
MAX_UNFINISHED = 2 * MAX_DEVICES
"""For each assignment or worker call."""
_URLS_PER_PLAN = 64


class _Transfer(ABC):
    def __init__(self, storage: Storage, size_bytes: int) -> None:
        self.storage = storage
        self.file_id = secrets.token_hex(16)
        self.size_bytes = size_bytes
        self.piece_bytes = max(PIECE_BYTES, math.ceil(size_bytes / MAX_PIECES))
        self.pieces = math.ceil(size_bytes / self.piece_bytes)
        self.used_at = time.monotonic()
        self.lock = asyncio.Lock()
        self.is_taken = False
        """The file is no longer this transfer's. It is remembered, in case the reply is lost."""

    @abstractmethod
    async def urls(self, pieces: range, own_url: str) -> list[str]: ...

    @abstractmethod
    async def join(self, sha256: str) -> None:
        """Make the pieces a file, or raise a 4xx if they are not the one that was meant."""

    @abstractmethod
    def discard(self) -> None: ...


class _ToBucket(_Transfer):
    """The bucket checks each piece's MD5, and whoever fetches the file checks its SHA-256."""

    def __init__(self, storage: Storage, size_bytes: int, bucket: Bucket) -> None:
        super().__init__(storage, size_bytes)
        self._bucket = bucket
        self._upload_id = ""

    async def urls(self, pieces: range, own_url: str) -> list[str]:
        call, bucket = self.storage.call, self._bucket
        if not self._upload_id:
            self._upload_id = await call(bucket.begin_pieces, self.file_id)
        return await call(bucket.piece_urls, self.file_id, self._upload_id, pieces)

    async def join(self, sha256: str) -> None:
        facts = self.file_id, self._upload_id, self.size_bytes
        if not self._upload_id or not await self.storage.call(self._bucket.join_pieces, *facts):
            raise _lost()

    def discard(self) -> None:
        self.storage.remove([self.file_id])


class _ToFolder(_Transfer):
    """Pieces come in order, so the file is hashed as it arrives and is never read back."""

    def __init__(self, storage: Storage, size_bytes: int) -> None:
        super().__init__(storage, size_bytes)
        if size_bytes > storage.free_bytes():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._partial = storage.path(f".{self.file_id}{PARTIAL_SUFFIX}")
        self._partial.touch()
        self._arrived = 0
        self._digest = hashlib.sha256()
        self._newest: object = None
        self._writing = threading.Lock()

    async def urls(self, pieces: range, own_url: str) -> list[str]:
        return [f"{own_url}/{piece}" for piece in pieces]

    async def receive(self, piece: int, chunks: AsyncIterable[bytes]) -> None:
        if piece < self._arrived:
            return
        if piece > self._arrived or piece >= self.pieces:
            raise _lost()
        start = position = piece * self.piece_bytes
        end = min(start + self.piece_bytes, self.size_bytes)
        # A request whose connection is dead may still be waiting here. It must write no more.
        digest = self._newest = self._digest.copy()

        def write(block: bytearray) -> None:
            nonlocal position
            digest.update(block)
            with self._writing:
                if self._newest is not digest or position + len(block) > end:
                    raise _wrong_piece(end - start)
                with self._partial.open("r+b") as file:
                    file.seek(position)
                    position += file.write(block)
                    if position == end:
                        # This starts the writing out, which leaves little for the final sync.
                        file.flush()
                        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)

        try:
            await spool(chunks, write)
        except FileNotFoundError:
            raise _lost() from None
        if position != end or self._newest is not digest:
            raise _wrong_piece(end - start)
        self._arrived, self._digest = piece + 1, digest

    async def join(self, sha256: str) -> None:
        if self._arrived < self.pieces:
            raise _lost()
        if self._digest.hexdigest() != sha256:
            raise checksum_mismatch(self._digest.hexdigest())
        await asyncio.to_thread(publish, self._partial, self.storage.path(self.file_id))

    def discard(self) -> None:
        self.storage.remove([self._partial.name, self.file_id])


class Transfers:
    """Used on the event loop only. `work` is the id of an assignment or a worker call."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._open: dict[tuple[str, str], _Transfer] = {}

    @property
    def works(self) -> set[str]:
        return {work for work, _ in self._open}

    async def plan(
        self, work: str, key: str, asked: TransferRequest, own_url: str, *, to_keep: bool = True
    ) -> TransferPlan:
        """A file that the service only reads and then removes never goes to a bucket."""
        if (work, key) not in self._open:
            self._open[work, key] = self._begin(work, asked.size_bytes, to_keep)
        transfer = self._find(work, key)
        if transfer.size_bytes != asked.size_bytes:
            raise Rejection(422, "invalid_request", "This key is for another file. Use a new one.")
        pieces = range(asked.first, min(asked.first + _URLS_PER_PLAN, transfer.pieces))
        async with transfer.lock:
            urls = await transfer.urls(pieces, own_url)
        direct = isinstance(transfer, _ToBucket)
        return TransferPlan(
            id=transfer.file_id, piece_bytes=transfer.piece_bytes, direct=direct, urls=urls
        )

    async def receive(self, work: str, key: str, piece: int, chunks: AsyncIterable[bytes]) -> None:
        transfer = self._find(work, key)
        if not isinstance(transfer, _ToFolder):
            raise Rejection(422, "invalid_request", "Send the pieces to the plan's URLs.")
        try:
            await transfer.receive(piece, chunks)
        except OSError as error:
            if is_disk_full(error):
                await self._drop(work, key)
            raise

    async def finish(
        self, work: str, key: str, sha256: str, take: Callable[[Upload], Awaitable[None]]
    ) -> None:
        """`take` records the file or removes it. A repeat of a call that succeeded does nothing."""
        async with (transfer := self._find(work, key)).lock:
            if self._find(work, key).is_taken:
                return
            try:
                await transfer.join(sha256)
                transfer.is_taken = True
                await take(Upload(transfer.file_id, sha256, transfer.size_bytes))
            except BaseException as error:
                may_pass = isinstance(error, Rejection) and error.status == 503
                if transfer.is_taken or not may_pass:
                    await self._drop(work, key)
                raise

    async def drop_abandoned(self, ended: Collection[str]) -> None:
        idle_since = time.monotonic() - IDLE_SECONDS
        for (work, key), transfer in list(self._open.items()):
            if (work in ended or transfer.used_at < idle_since) and not transfer.lock.locked():
                await self._drop(work, key)

    def _begin(self, work: str, size_bytes: int, to_keep: bool) -> _Transfer:
        own = (each for (other, _), each in self._open.items() if other == work)
        if sum(not each.is_taken for each in own) >= MAX_UNFINISHED:
            detail = f"{MAX_UNFINISHED:,} files are on their way already. Finish one first."
            raise Rejection(429, "busy", detail)
        if to_keep and self._storage.bucket:
            return _ToBucket(self._storage, size_bytes, self._storage.bucket)
        return _ToFolder(self._storage, size_bytes)

    def _find(self, work: str, key: str) -> _Transfer:
        if (transfer := self._open.get((work, key))) is None:
            raise _lost()
        transfer.used_at = time.monotonic()
        return transfer

    async def _drop(self, work: str, key: str) -> None:
        if (transfer := self._open.pop((work, key), None)) and not transfer.is_taken:
            await asyncio.to_thread(transfer.discard)


def _lost() -> Rejection:
    return Rejection(410, "upload_lost", "Earlier pieces are missing. Ask for the plan again.")


def _wrong_piece(size_bytes: int) -> Rejection:
    detail = f"This piece must have {size_bytes:,} bytes, and come once at a time. Send it again."
    return Rejection(400, "invalid_piece", detail)
