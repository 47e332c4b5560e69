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
    """Each GPU is read in its own thread, so one that hangs costs neither the lease nor others."""

    def __init__(self, machine: Machine) -> None:
        count = len(machine.devices) if machine.accelerator == "cuda" else 0
        self.latest = [Reading()] * count
        self._machine = machine
        self._read_at = [0.0] * count
        self._woken = [threading.Event() for _ in range(count)]
        self._stopped = False

    def start(self) -> None:
        for index in range(len(self.latest)):
            threading.Thread(target=self._run, args=[index], name="meter", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        for woken in self._woken:
            woken.set()

    async def read(self, index: int) -> Reading:
        """A reading that was begun after this call."""
        asked_at = time.monotonic()
        self._woken[index].set()
        while self._read_at[index] < asked_at:
            if time.monotonic() > asked_at + _PATIENCE_SECONDS:
                return Reading(error=f"No answer in {_PATIENCE_SECONDS} s")
            await asyncio.sleep(0.005)
        return self.latest[index]

    def _run(self, index: int) -> None:
        is_initialised = False
        while not self._stopped:
            self._woken[index].clear()
            began = time.monotonic()
            if not is_initialised:
                with suppress(pynvml.NVMLError):  # The reading then fails, and says so.
                    pynvml.nvmlInit()
                    is_initialised = True
            self.latest[index] = self._read(index)
            self._read_at[index] = began
            self._woken[index].wait(_INTERVAL_SECONDS)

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
