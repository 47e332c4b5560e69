"""Finding a machine's GPUs through NVML, or else its CPU slots."""

import logging
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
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
    capability: tuple[int, int] | None = None
    nvml_index: int = 0
    is_known: bool = True
    """False while NVML cannot read it. It keeps its place, so that the others keep their ids."""

    @property
    def address(self) -> str | int:
        return self.uuid or self.nvml_index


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
        gpus = [_describe_if_possible(index) for index in range(pynvml.nvmlDeviceGetCount())]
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
            matches = [_describe_if_possible(entry)]
        else:
            matches = [gpu for gpu in gpus if entry and str(gpu.uuid).startswith(entry)]
            if not matches and entry.startswith("GPU-") and not all(g.is_known for g in gpus):
                matches = [_describe_if_possible(entry)]
        if len(matches) != 1 or matches[0] in selected:
            break
        selected += matches
    return selected


def _describe_if_possible(address: str | int) -> Device:
    try:
        return describe(address)
    except pynvml.NVMLError:
        uuid, index = (address, 0) if isinstance(address, str) else (None, address)
        offer = DeviceOffer(name="unreadable GPU", is_slice=_is_slice(address))
        # So that it does not deny bf16 to the others.
        return Device(offer, has_bf16=True, uuid=uuid, nvml_index=index, is_known=False)


def describe(address: str | int) -> Device:
    handle, is_slice = handle_of(address), _is_slice(address)
    memory_bytes = None
    with unless_unreported():
        memory_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    capability = None if is_slice else tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    name = pynvml.nvmlDeviceGetName(handle)
    return Device(
        DeviceOffer(name=name, memory_bytes=memory_bytes, is_slice=is_slice),
        has_bf16=capability is None or capability >= _FIRST_CAPABILITY_WITH_BF16,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        capability=capability,
    )


def handle_of(address: str | int) -> Any:
    if isinstance(address, str):
        return pynvml.nvmlDeviceGetHandleByUUID(address)
    return pynvml.nvmlDeviceGetHandleByIndex(address)


@contextmanager
def unless_unreported() -> Iterator[None]:
    """Memory is not reported where it is shared with the CPU, nor for a GPU that MIG has split."""
    try:
        yield
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION):
            raise


def _is_slice(address: str | int) -> bool:
    return str(address).startswith("MIG-")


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


def host_memory_bytes() -> int:
    """With swap, since a job that needs it is slow but does run."""
    size_bytes: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        size_bytes = min(size_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    swap_bytes: int = psutil.swap_memory().total
    return size_bytes + swap_bytes
