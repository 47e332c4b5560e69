"""Sends an attempt's checkpoints and artifacts, while training goes on."""

import asyncio
import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from urllib.parse import quote

from trainport import result_pack
from trainport.protocol import CheckpointPart
from trainport.script_files import FileSet
from trainport.transfers import PIECE_BYTES
from trainport_worker.agent.client import ServiceClient
from trainport_worker.agent.outbox import Outbox
from trainport_worker.agent.replies import Refused, Revoked, ServiceFull, StorageLost
from trainport_worker.agent.script_files import ScriptFiles
from trainport_worker.programs.scripts.project import LEDGER_FILE, content_in, read_ledger
from trainport_worker.programs.scripts.results import Results, gather
from trainport_worker.runtime.messages import CheckpointWritten

_FULL_DISK_RETRY_SECONDS = 2


@dataclass
class _File:
    path: Path
    part: CheckpointPart


@dataclass
class _Lane:
    """One rank's parts, which are sent one after another, beside those of the other ranks."""

    waiting: _File | None = None
    unsent: _File | None = None
    """The service had no room for it. It is tried again if nothing newer comes."""
    sender: asyncio.Task[None] | None = None


class Uploads:
    """A part's file is gone from its path once it is stored or given up. The ranks wait for that
    before they write another sharded checkpoint, so all nodes send the same ones."""

    def __init__(self, client: ServiceClient, assignment_id: str, outbox: Outbox) -> None:
        self._client = client
        self._url = f"/v1/workers/assignments/{assignment_id}"
        self._outbox = outbox
        self._has_warned = False
        self._lanes: dict[int, _Lane] = {}
        self._sent: dict[tuple[int, int], str] = {}
        """The SHA-256 of the large artifacts that are stored, by their devices and inodes."""
        self._script_files = ScriptFiles(client, assignment_id, self.warn_of_bucket)
        self._project_sender: asyncio.Task[None] | None = None
        self._script_results: Results | None = None
        self.tasks = asyncio.TaskGroup()
        """To be entered for as long as anything is offered or sent."""

    def offer(self, written: CheckpointWritten) -> None:
        """Only a rank's newest waits its turn, so an absent service cannot fill this disk."""
        lane = self._lanes.setdefault(written.part, _Lane())
        for older in (lane.waiting, lane.unsent):
            if older:
                older.path.unlink()
        part = CheckpointPart(**written.model_dump(exclude={"type", "path"}))
        lane.waiting, lane.unsent = _File(written.path, part), None
        if lane.sender is None or lane.sender.done():
            lane.sender = self.tasks.create_task(self._empty(lane))

    def offer_project(self, frozen: Path) -> None:
        self._project_sender = self.tasks.create_task(self._send_project(frozen))

    async def gather_script_results(self, scratch_dir: Path, node: int) -> None:
        """For `finish` to send."""
        if self._project_sender:
            await self._project_sender
        self._script_results = await asyncio.to_thread(gather, scratch_dir, node)
        for code, message in self._script_results.warnings:
            self._outbox.warn(code, message)

    def warn_of_bucket(self, cause: str) -> None:
        if not self._has_warned:
            message = f"The job's files are waiting for the bucket. {cause}"
            self._outbox.warn("storage_unavailable", message)
        self._has_warned = True

    def skip_to_newest(self) -> None:
        """Every rank has written its last part, so that an end need not wait for older ones."""
        for lane in self._lanes.values():
            if lane.waiting and lane.sender:
                lane.sender.cancel()
                lane.sender = self.tasks.create_task(self._empty(lane))

    async def finish(self, artifacts: dict[str, Path], *, give_up: Callable[[], bool]) -> bool:
        """Send what is left, and say whether all of it arrived.

        These files are the result of the run, so they wait for room on a full service.
        """
        if senders := [lane.sender for lane in self._lanes.values() if lane.sender]:
            await asyncio.wait(senders)
        small = await asyncio.to_thread(_read_small, artifacts)
        remaining = [(name, path) for name, path in artifacts.items() if name not in small]
        warned = False
        while True:
            try:
                if (results := self._script_results) and not results.is_empty:
                    await self._outbox.flush()
                    await self._script_files.store(results.files, results.sources.get)
                if small:
                    await self._send_small(small)
                    small = {}
                while remaining:
                    await self._send_artifact(*remaining[-1])
                    remaining.pop()
                for lane in self._lanes.values():
                    if lane.unsent:
                        await self._send(lane.unsent)
                        lane.unsent = None
                return True
            except ServiceFull as error:
                if give_up():
                    return False
                if not warned and not isinstance(error, StorageLost):
                    self._outbox.warn(
                        "disk_full",
                        "Training has ended, but the service's disk has no room for the results. "
                        "The worker holds them until you free some space or cancel the job.",
                    )
                warned = True
                await asyncio.sleep(_FULL_DISK_RETRY_SECONDS)

    async def _send_small(self, files: dict[str, bytes]) -> None:
        body = result_pack.encode(files)
        url = f"{self._url}/artifacts?sha256={hashlib.sha256(body).hexdigest()}"
        await self._client.exchange("PUT", url, body, self.warn_of_bucket)

    async def _send_artifact(self, name: str, path: Path) -> None:
        """The best weights are often the last ones too, and then one file has both names."""
        url, facts = f"{self._url}/artifacts/{quote(name)}", await asyncio.to_thread(path.stat)
        if sha256 := self._sent.get((facts.st_dev, facts.st_ino)):
            await self._client.post(f"{url}?sha256={sha256}", b"")
            return
        sha256 = await self._client.upload(url, path, self.warn_of_bucket)
        if facts.st_size > PIECE_BYTES:
            self._sent[facts.st_dev, facts.st_ino] = sha256

    async def _send_project(self, frozen: Path) -> None:
        """The host builds the next version on the ledger of the last one that was stored."""
        ledger = await asyncio.to_thread(read_ledger, frozen)
        try:
            await self._outbox.flush()
            files = FileSet(project=list(ledger.files.values()))
            await self._script_files.store(files, partial(content_in, frozen))
        except Revoked:
            raise
        except (Refused, FileNotFoundError) as error:
            self._outbox.warn(
                "disk_full" if type(error) is ServiceFull else "checkpoint_refused",
                f"The service did not store the project, and its last version stands: {error}",
            )
        else:
            await asyncio.to_thread((frozen / LEDGER_FILE).replace, frozen.parent / LEDGER_FILE)
        await asyncio.to_thread(shutil.rmtree, frozen)

    async def _empty(self, lane: _Lane) -> None:
        while file := lane.waiting:
            lane.waiting = None
            await self._send_or_keep(lane, file)

    async def _send_or_keep(self, lane: _Lane, file: _File) -> None:
        try:
            await self._send(file)
        except Revoked:
            raise
        except Refused as error:
            self._outbox.warn(
                "disk_full" if type(error) is ServiceFull else "checkpoint_refused",
                f"The service did not store a checkpoint, and earlier ones stand: {error}",
            )
            if lane.waiting is None and isinstance(error, ServiceFull):
                aside = file.path.with_name(f"unsent-{file.part.part}")
                lane.unsent = _File(file.path.rename(aside), file.part)
                return
        await asyncio.to_thread(file.path.unlink)

    async def _send(self, file: _File) -> None:
        # A resume skips the epochs that a checkpoint holds, so their events must be stored first.
        await self._outbox.flush()
        await self._client.upload(
            f"{self._url}/checkpoint", file.path, self.warn_of_bucket, **file.part.model_dump()
        )


def _read_small(artifacts: dict[str, Path]) -> dict[str, bytes]:
    """Those that go in one call. They are sent last first, so `model.json` precedes the weights."""
    last_first = reversed(artifacts.items())
    small = takewhile(lambda item: item[1].stat().st_size <= result_pack.MAX_FILE_BYTES, last_first)
    return {name: path.read_bytes() for name, path in islice(small, result_pack.MAX_FILES)}
