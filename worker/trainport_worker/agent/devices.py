"""Finding a machine's GPUs through NVML, or else its CPU slots."""

import logging
import math
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from trainport.protocol import DeviceOffer
from trainport.refusal import Refusal
from trainport.settings import WorkerSettings
from trainport.spec import Accelerator
from trainport_worker.runtime.launch import MAX_PROCESSES

log = logging.getLogger(__name__)

_FIRST_CAPABILITY_WITH_BF16 = (8, 0)


@dataclass(frozen=True)
class Device:
    offer: DeviceOffer
    has_bf16: bool
    uuid: str | None = None


@dataclass(frozen=True)
class Machine:
    accelerator: Accelerator
    devices: list[Device]
    cores: int

    def environment(self, indices: list[int]) -> dict[str, str]:
        """Shows a process only these GPUs. By UUID, since CUDA and NVML may number them apart."""
        uuids = [uuid for index in indices if (uuid := self.devices[index].uuid)]
        return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}


def discover(settings: WorkerSettings) -> Machine:
    if settings.gpus and settings.cpu_devices:
        raise Refusal("--gpus", "A worker offers GPUs or CPU slots. Leave out --cpu-devices.")
    cores = _allowed_cores()
    gpus = [] if settings.cpu_devices else _visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if settings.gpus:
        chosen = list(dict.fromkeys(int(index) for index in settings.gpus.split(",")))
        if max(chosen) >= len(gpus):
            raise Refusal(
                "--gpus",
                f"There is no GPU {max(chosen)}: {len(gpus)} are visible, counted from 0. Check "
                "nvidia-smi and CUDA_VISIBLE_DEVICES, or use --cpu-devices.",
            )
        gpus = [gpus[index] for index in chosen]
    if gpus:
        return Machine("cuda", gpus, cores)
    slots = settings.cpu_devices or min(4, max(2, cores))
    if slots > MAX_PROCESSES:
        raise Refusal("--cpu-devices", f"Give at most {MAX_PROCESSES}.")
    return Machine("cpu", [_cpu_slot()] * slots, cores)


def _visible_gpus(visible: str | None) -> list[Device]:
    if visible in ("", "-1") or not _start_nvml():
        return []
    try:
        count = pynvml.nvmlDeviceGetCount()
        gpus = [_describe(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(count)]
        return gpus if visible is None else _select(gpus, visible)
    except pynvml.NVMLError as error:
        raise _nvml_failed(error) from error
    finally:
        pynvml.nvmlShutdown()


def _start_nvml() -> bool:
    """False without a driver. One that is broken must not turn a GPU machine into CPU slots."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
            log.warning("NVIDIA's driver is installed but not loaded, so no GPU is offered.")
        elif error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise _nvml_failed(error) from error
        return False
    return True


def _nvml_failed(error: Exception) -> Refusal:
    return Refusal(
        "GPUs",
        f"NVML failed: {str(error).rstrip('.')}. Check nvidia-smi, reboot if the driver was just "
        "updated, or use --cpu-devices.",
    )


def _select(gpus: list[Device], visible: str) -> list[Device]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does: up to the first entry that names no single GPU."""
    selected: list[Device] = []
    for entry in map(str.strip, visible.split(",")):
        if entry.isdecimal():
            matches = gpus[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            matches = [_describe(pynvml.nvmlDeviceGetHandleByUUID(entry), is_mig=True)]
        else:
            matches = [gpu for gpu in gpus if entry and str(gpu.uuid).startswith(entry)]
        if len(matches) != 1 or matches[0] in selected:
            break
        selected += matches
    return selected


def _describe(handle: Any, *, is_mig: bool = False) -> Device:
    memory_bytes = None
    # Not reported where memory is shared with the CPU, nor for a GPU that MIG has split.
    with suppress(pynvml.NVMLError):
        memory_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return Device(
        DeviceOffer(name=pynvml.nvmlDeviceGetName(handle), memory_bytes=memory_bytes),
        has_bf16=is_mig
        or tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)) >= _FIRST_CAPABILITY_WITH_BF16,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
    )


def _cpu_slot() -> Device:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    info = {key.strip(): value.strip() for key, _, value in lines}
    flags = (info.get("flags") or info.get("Features", "")).split()
    return Device(
        DeviceOffer(name=info.get("model name") or platform.machine()),
        has_bf16=not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags),
    )


def _allowed_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    # A container's CPU quota does not show in the affinity mask.
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
