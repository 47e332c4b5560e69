"""Describes the machine for the GPU report, and writes its number of GPUs to the given file."""

import sys
from pathlib import Path

import pynvml
import torch

from benchmarks.machine import describe_machine


def describe_gpus():
    pynvml.nvmlInit()
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    print(f"driver {pynvml.nvmlSystemGetDriverVersion()}, NCCL {nccl}")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        size = f"{card.total_memory / 2**30:.0f} GiB"
        print(f"cuda:{index}: {card.name}, {size}, compute capability {card.major}.{card.minor}")
    print(f"cuDNN {torch.backends.cudnn.version()}, kernels for {torch.cuda.get_arch_list()}")


if __name__ == "__main__":
    print(f"{describe_machine()}\ntorch is built for CUDA {torch.version.cuda}")
    if torch.cuda.is_available():
        describe_gpus()
    # A package that is absent is better named once, here, than by every check.
    import trainport_worker.agent.startup  # noqa: F401

    Path(sys.argv[1]).write_text(str(torch.cuda.device_count() * torch.cuda.is_available()))
