"""What all of a worker's attempts share."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from trainport_worker.agent.client import ServiceClient
from trainport_worker.agent.devices import Machine
from trainport_worker.agent.launcher import Launcher
from trainport_worker.runtime.cache import Cache
from trainport_worker.runtime.data_root import find_folder


@dataclass
class WorkerContext:
    machine: Machine
    client: ServiceClient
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
