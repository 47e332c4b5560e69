"""What all of a worker's attempts share."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from worker.agent.devices import Machine
from worker.agent.launcher import Launcher
from worker.agent.link import Link
from worker.cache import Cache
from worker.data_root import find_folder


@dataclass
class Site:
    machine: Machine
    link: Link
    launcher: Launcher
    scratch_dir: Path
    datasets_dir: Path
    data_root: Path | None
    cache: Cache
    advertise_host: str | None = None
    _device_locks: defaultdict[int, asyncio.Lock] = field(
        default_factory=lambda: defaultdict(asyncio.Lock)
    )

    def find(self, path: str) -> Path | None:
        return find_folder(self.data_root, path)

    @asynccontextmanager
    async def holding(self, devices: list[int]) -> AsyncIterator[None]:
        """After a lapsed lease the service may give out devices whose ranks are not yet dead."""
        async with AsyncExitStack() as held:
            for device in sorted(devices):
                await held.enter_async_context(self._device_locks[device])
            yield
