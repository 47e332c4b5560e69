"""What all of a worker's attempts share."""

from dataclasses import dataclass
from pathlib import Path

from trainport_worker.agent.client import ServiceClient
from trainport_worker.agent.devices import Machine
from trainport_worker.agent.health import Health
from trainport_worker.agent.launcher import Launcher
from trainport_worker.runtime.cache import Cache
from trainport_worker.runtime.data_root import find_path


@dataclass
class WorkerContext:
    machine: Machine
    client: ServiceClient
    launcher: Launcher
    scratch_dir: Path
    datasets_dir: Path
    data_root: Path | None
    cache: Cache
    health: Health
    warm_memory_bytes: int
    advertise_host: str | None = None

    def find(self, path: str) -> Path | None:
        return find_path(self.data_root, path)
