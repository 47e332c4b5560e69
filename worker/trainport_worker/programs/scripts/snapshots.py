"""Stores the script's checkpoint folder as numbered tar files, never with a half-written file."""

import os
import stat
import tarfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from trainport_worker.programs.scripts.epochs import Position
from trainport_worker.programs.scripts.folders import CHECKPOINT, entries
from trainport_worker.runtime.bundles import MAX_FILES, Limits, unpack
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.errors import JobFailure, disk_full_message, is_disk_full
from trainport_worker.runtime.messages import CheckpointWritten

MAX_CHECKPOINT_BYTES = 200 * 2**30
_FORMAT = "1"
_FORMAT_KEY, _POSITION_KEY = "trainport.format", "trainport.position"
_BUSY_WARNING_SECONDS = 60

Listing = dict[str, tuple[int, int, int]]


class Snapshots:
    def __init__(self, scratch_dir: Path, last_version: int, channel: Channel) -> None:
        self.folder = scratch_dir.resolve() / CHECKPOINT
        self.folder.mkdir()
        self._version = last_version
        self._channel = channel
        self._stored: Listing = {}
        self._busy_since: float | None = None
        self._warned: set[str] = set()

    def restore(self, archive: Path) -> Position:
        with tarfile.open(archive) as tar:
            headers = tar.pax_headers
        if headers.get(_FORMAT_KEY) != _FORMAT:
            message = "The checkpoint is from a newer Trainport. Upgrade this worker, and resume."
            raise JobFailure("training_error", message)
        unpack(archive, self.folder, Limits("The checkpoint", size_bytes=MAX_CHECKPOINT_BYTES))
        archive.unlink()
        self._stored = self._list()
        return Position.model_validate_json(headers[_POSITION_KEY])

    def has_changed(self) -> bool:
        with suppress(OSError):
            return self._is_new(self._list())
        return True

    def is_being_written(self, processes: Iterable[psutil.Process]) -> bool:
        """A file that is open for appending is a log, which is never finished."""
        for process in processes:
            with suppress(psutil.Error):
                for file in process.open_files():
                    is_saving = file.flags & os.O_ACCMODE and not file.flags & os.O_APPEND
                    if is_saving and Path(file.path).is_relative_to(self.folder):
                        return True
        return False

    def store(self, position: Position) -> bool:
        """False if the script was writing, so that it is worth trying again soon."""
        path = self.folder.with_name(f"checkpoint-{self._version + 1}.tar")
        try:
            listing = self._list()
            if not self._is_new(listing) or not self._fits(listing):
                return True
            is_whole = not self._is_busy() and self._pack(listing, position, path)
        except OSError as error:
            path.unlink(missing_ok=True)
            cause = disk_full_message(path.parent) if is_disk_full(error) else error.strerror
            self.warn("checkpoint_skipped", f"The checkpoint folder was not stored. {cause}")
            return True
        if not is_whole:
            path.unlink(missing_ok=True)
            self._note_busy()
            return False
        self._version, self._stored, self._busy_since = self._version + 1, listing, None
        self._channel.send(CheckpointWritten(path=path, epoch=position.epoch, step=self._version))
        return True

    def warn(self, code: str, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._channel.warn(code, message)

    def _list(self) -> Listing:
        listing = {}
        for name, facts in entries(self.folder):
            if stat.S_ISREG(facts.st_mode):
                listing[name] = (facts.st_size, facts.st_mtime_ns, facts.st_ino)
            else:
                message = "Links in the checkpoint folder are not stored. Copy the file instead."
                self.warn("checkpoint_link", message)
        return listing

    def _is_new(self, listing: Listing) -> bool:
        """An empty folder is not: the script may have removed its old state to save the next."""
        return bool(listing) and listing != self._stored

    def _fits(self, listing: Listing) -> bool:
        size_bytes = sum(size for size, *_ in listing.values())
        fits = len(listing) <= MAX_FILES and size_bytes <= MAX_CHECKPOINT_BYTES
        if not fits:
            self.warn(
                "checkpoint_skipped",
                f"The checkpoint folder is not stored while it has more than {MAX_FILES:,} files "
                f"or {MAX_CHECKPOINT_BYTES // 2**30} GiB. Keep only the latest state in it.",
            )
        return fits

    def _is_busy(self) -> bool:
        return self.is_being_written(psutil.Process().children(recursive=True))

    def _pack(self, listing: Listing, position: Position, path: Path) -> bool:
        headers = {_FORMAT_KEY: _FORMAT, _POSITION_KEY: position.model_dump_json()}
        try:
            with tarfile.open(path, "w", pax_headers=headers) as tar:
                for name, (size, *_) in listing.items():
                    member = tarfile.TarInfo(name)
                    member.size = size
                    with (self.folder / name).open("rb") as file:
                        tar.addfile(member, file)
        except OSError:
            if self._list() == listing:
                raise
            return False
        return self._list() == listing

    def _note_busy(self) -> None:
        self._busy_since = self._busy_since or time.monotonic()
        if time.monotonic() - self._busy_since > _BUSY_WARNING_SECONDS:
            self.warn(
                "checkpoint_busy",
                "The checkpoint folder cannot be stored, as the script never stops writing to it. "
                "Save less often, and keep logs in TRAINPORT_OUTPUT_DIR.",
            )
