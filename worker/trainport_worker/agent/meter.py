"""Reads how busy and how full the GPUs are."""

import threading
from contextlib import suppress

import pynvml

from trainport.protocol import DeviceUsage
from trainport_worker.agent.devices import Machine

_INTERVAL_SECONDS = 2


class Meter:
    """Reads in a thread of its own, since a driver that hangs must not cost the lease."""

    def __init__(self, machine: Machine) -> None:
        self.latest: list[DeviceUsage] = []
        self._uuids = [device.uuid for device in machine.devices if device.uuid]
        self._stopped = threading.Event()

    def start(self) -> None:
        if self._uuids:
            threading.Thread(target=self._run, name="meter", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            while not self._stopped.is_set():
                self.latest = [_usage(uuid) for uuid in self._uuids]
                self._stopped.wait(_INTERVAL_SECONDS)


def _usage(uuid: str) -> DeviceUsage:
    percent = used_bytes = None
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        # A MIG slice reports no utilisation, and a GPU that shares the CPU's memory none of that.
        with suppress(pynvml.NVMLError):
            percent = min(100, pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
        used_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).used
    return DeviceUsage(utilization_percent=percent, memory_used_bytes=used_bytes)
