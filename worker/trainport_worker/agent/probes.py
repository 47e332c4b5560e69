"""Tries whether a disk takes a file, and whether a GPU computes."""

import asyncio
import errno
import os
import shutil
import tempfile
from pathlib import Path

from trainport.resources import WorkerProblem
from trainport_worker.agent.devices import Machine
from trainport_worker.agent.launcher import ForkServerFailed, Launcher
from trainport_worker.runtime.errors import disk_full_message, is_disk_full

PROBE_ENTRY = "trainport_worker.programs.probe:probe_cuda"
_PROBE_SECONDS = 120
_PROBE_BYTES = 2**20
_MAX_COMPLAINT_CHARACTERS = 500
_OLDEST_CAPABILITY_OF_CUDA_13 = (7, 5)
_INSTALL_FOR_CUDA_12 = (
    "`pip install --force-reinstall torch torchvision "
    "--index-url https://download.pytorch.org/whl/cu126`"
)


def probe_disk(*folders: Path, roomy: bool = False) -> WorkerProblem | None:
    """A real file, since the free space shows no quota, lack of inodes or read-only mount.

    With `roomy`, a tenth of the disk must be free too: at least 1 GiB, and at most half of it.
    """
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                os.posix_fallocate(file.fileno(), 0, _PROBE_BYTES)
            total, _, free = shutil.disk_usage(folder)
            if roomy and free < min(max(total // 10, 2**30), total // 2):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            if is_disk_full(error):
                return WorkerProblem(code="disk_full", message=disk_full_message(folder))
            message = f"The worker cannot write to {folder}: {error.strerror}. Check that disk."
            return WorkerProblem(code="disk_unusable", message=message)
    return None


async def probe_gpu(launcher: Launcher, machine: Machine, index: int) -> str | None:
    """What keeps a process from computing on it. The first that can settles how ranks start."""
    for spawn in (False, True) if launcher.spawn is None else (launcher.spawn,):
        complaint = await _compute(launcher, machine.environment([index]), spawn=spawn)
        if complaint is None:
            launcher.settle(spawn=spawn)
            break
    return complaint


def advice_on_mismatch(
    complaint: str, torch_version: str, capability: tuple[int, int] | None
) -> str | None:
    """What to install, if this torch can never use the GPU. None for any other complaint."""
    if "driver on your system is too old" in complaint or "version is insufficient" in complaint:
        return (
            f"The NVIDIA driver is too old for torch {torch_version}. Update it (CUDA 13 needs "
            f"driver 580), or install a build for CUDA 12: {_INSTALL_FOR_CUDA_12}."
        )
    if "no kernel image is available" in complaint and capability:
        lack = "torch {} has no kernels for compute capability {}.{}.".format(
            torch_version, *capability
        )
        if capability < _OLDEST_CAPABILITY_OF_CUDA_13:
            return f"The GPU is too old: {lack} Install a build that has: {_INSTALL_FOR_CUDA_12}."
        return f"The GPU is too new: {lack} Install the newest torch and torchvision for CUDA."
    if "not compiled with CUDA" in complaint:
        return f"torch {torch_version} is built without CUDA. Install a build that has it."
    if "Found no NVIDIA driver" in complaint:
        return "torch finds no CUDA driver. Install NVIDIA's, or give the container its GPUs."
    return None


async def _compute(launcher: Launcher, environment: dict[str, str], *, spawn: bool) -> str | None:
    try:
        async with (
            launcher.launch(PROBE_ENTRY, [environment], spawn=spawn) as group,
            asyncio.timeout(_PROBE_SECONDS),
        ):
            output = await group.processes[0].output.read()
            if await group.next_exit() == (0, 0):
                return None
    except TimeoutError:
        return f"No answer in {_PROBE_SECONDS} s."
    except (ForkServerFailed, OSError) as error:
        return str(error)
    last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
    return last_line[:_MAX_COMPLAINT_CHARACTERS] or "It crashed."
