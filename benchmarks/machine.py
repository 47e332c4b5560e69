"""The hardware and the versions behind a figure."""

import os
import platform
import re
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch

import trainport


@cache
def gpu_count() -> int:
    return torch.cuda.device_count()


def accelerator_for(devices: int) -> str:
    """Ranks never share a GPU, so a machine with too few of them is measured on its CPU."""
    return "cuda" if gpu_count() >= devices else "cpu"


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def _with_version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def describe_machine() -> str:
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    gpus = [torch.cuda.get_device_name(index) for index in range(gpu_count())]
    names = ("torch", "torchvision", "lightning", "accelerate", "fastapi", "sqlmodel")
    packages = ", ".join([f"trainport {trainport.__version__}", *map(_with_version, names)])
    return (
        f"{named[1] if named else platform.machine()}, {core_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {', '.join(gpus) or 'no GPU'}; "
        f"load average {os.getloadavg()[0]:.2f}\n"
        f"Linux {platform.release()}, Python {platform.python_version()}, {packages}"
    )
