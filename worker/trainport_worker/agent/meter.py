"""Reads how busy and how full the GPUs are, and whether the driver still reaches them."""

import asyncio
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import pynvml

from trainport.protocol import DeviceUsage
from trainport_worker.agent.devices import Machine, describe, handle_of, unless_unreported

_INTERVAL_SECONDS = 2
_PATIENCE_SECONDS = 30


@dataclass(frozen=True)
class Reading:
    usage: DeviceUsage = field(default_factory=DeviceUsage)
    error: str | None = None


class Meter:
    """Reads in a thread of its own, since a driver that hangs must not cost the lease."""

    def __init__(self, machine: Machine) -> None:
        self.latest: list[Reading] = []
        self._machine = machine
        self._read_at = 0.0
        self._woken = threading.Event()
        self._stopped = False

    def start(self) -> None:
        if self._machine.accelerator == "cuda":
            threading.Thread(target=self._run, name="meter", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()

    async def read(self, index: int) -> Reading:
        """A reading that was begun after this call."""
        asked_at = time.monotonic()
        self._woken.set()
        while self._read_at < asked_at:
            if time.monotonic() > asked_at + _PATIENCE_SECONDS:
                return Reading(error=f"No answer in {_PATIENCE_SECONDS} s")
            await asyncio.sleep(0.005)
        return self.latest[index]

    def _run(self) -> None:
        with suppress(pynvml.NVMLError):  # Each reading then fails, and says so.
            pynvml.nvmlInit()
        while not self._stopped:
            self._woken.clear()
            began = time.monotonic()
            self.latest = [self._read(index) for index in range(len(self._machine.devices))]
            self._read_at = began
            self._woken.wait(_INTERVAL_SECONDS)

    def _read(self, index: int) -> Reading:
        devices = self._machine.devices
        percent = used_bytes = None
        try:
            if not devices[index].is_known:
                devices[index] = describe(devices[index].address)
            handle = handle_of(devices[index].address)
            # A MIG slice reports no utilisation.
            with suppress(pynvml.NVMLError):
                percent = min(100, pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
            with unless_unreported():
                used_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).used
        except pynvml.NVMLError as error:
            return Reading(error=str(error).rstrip("."))
        return Reading(DeviceUsage(utilization_percent=percent, memory_used_bytes=used_bytes))
