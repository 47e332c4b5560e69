"""Sends an attempt's checkpoints and artifacts, while training goes on."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from trainport_worker.agent.client import Refused, Revoked, ServiceClient, ServiceFull
from trainport_worker.agent.outbox import Outbox
from trainport_worker.runtime.messages import CheckpointWritten

_FULL_DISK_RETRY_SECONDS = 2


class Uploads:
    def __init__(self, client: ServiceClient, assignment_id: str, outbox: Outbox) -> None:
        self._client = client
        self._url = f"/v1/workers/assignments/{assignment_id}"
        self._outbox = outbox
        self._waiting: CheckpointWritten | None = None
        self._unsent: CheckpointWritten | None = None
        self._offered = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()

    def offer(self, checkpoint: CheckpointWritten) -> None:
        """Only the newest waits its turn, so an absent service cannot fill this disk."""
        for older in (self._waiting, self._unsent):
            if older:
                older.path.unlink()
        self._waiting, self._unsent = checkpoint, None
        self._idle.clear()
        self._offered.set()

    async def send_checkpoints(self) -> None:
        """Runs until it is cancelled."""
        while await self._offered.wait():
            self._offered.clear()
            checkpoint, self._waiting = self._waiting, None
            if checkpoint:
                await self._send_or_keep(checkpoint)
            if self._waiting is None:
                self._idle.set()

    async def finish(self, artifacts: dict[str, Path], *, give_up: Callable[[], bool]) -> bool:
        """Send what is left, and say whether all of it arrived.

        These files are the result of the run, so they wait for room on a full service.
        """
        await self._idle.wait()
        remaining = list(artifacts.items())
        warned = False
        while True:
            try:
                while remaining:
                    name, path = remaining[-1]
                    await self._client.upload(f"{self._url}/artifacts/{quote(name)}", path)
                    remaining.pop()
                if self._unsent:
                    await self._send(self._unsent)
                return True
            except ServiceFull:
                if give_up():
                    return False
                if not warned:
                    self._outbox.warn(
                        "disk_full",
                        "Training has ended, but the service's disk has no room for the results. "
                        "The worker holds them until you free some space or cancel the job.",
                    )
                warned = True
                await asyncio.sleep(_FULL_DISK_RETRY_SECONDS)

    async def _send_or_keep(self, checkpoint: CheckpointWritten) -> None:
        try:
            await self._send(checkpoint)
        except Revoked:
            raise
        except Refused as error:
            self._outbox.warn(
                "disk_full" if isinstance(error, ServiceFull) else "checkpoint_refused",
                f"The service did not store a checkpoint, and earlier ones stand: {error}",
            )
            if self._waiting is None and isinstance(error, ServiceFull):
                self._unsent = checkpoint
                return
        checkpoint.path.unlink()

    async def _send(self, checkpoint: CheckpointWritten) -> None:
        # A resume skips the epochs that a checkpoint holds, so their events must be stored first.
        await self._outbox.flush()
        await self._client.upload(
            f"{self._url}/checkpoint", checkpoint.path, epoch=checkpoint.epoch, step=checkpoint.step
        )
