"""A rank's devices. All that knows about CUDA is in this file."""

import ctypes
import inspect
import os
import shutil
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import Store
from torch.nn.parallel import DistributedDataParallel, data_parallel

from trainport_worker.training.replicas import CpuReplicas
from trainport_worker.training.small_maps import spare_padding

_RESIDENT_SHARE_OF_FREE_MEMORY = 0.25
_SHARED_MEMORY_FOR_NCCL_BYTES = 256 * 2**20
# The agent notices a hang. torch's own timeout would also fire while a peer compiles.
_NEVER = timedelta(days=30)

Moment = float | torch.cuda.Event


class Hardware:
    """CPU slots. The subclass below overrides what differs on GPUs."""

    backend = "gloo"

    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def configure(self, *, deterministic: bool) -> None:
        _keep_freed_memory()

    def seed(self, seed: int) -> None:
        # `torch.manual_seed` also walks every other backend, which is too slow for each piece.
        torch.default_generator.manual_seed(seed)

    def now(self) -> Moment:
        """The point that the device's work has been asked up to."""
        return time.perf_counter()

    def seconds_since(self, moment: Moment) -> float:
        """It waits for the device."""
        assert isinstance(moment, float)
        return time.perf_counter() - moment

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a CPU tensor to the device without waiting for the device."""
        return tensor

    def has_room_for(self, tensor: Tensor) -> bool:
        """Whether a whole dataset may stay on the device."""
        return False

    def place(self, model: nn.Module, *, replicated: bool, as_it_is: bool) -> None:
        layout = torch.preserve_format if as_it_is else torch.channels_last
        model.to(self.device, memory_format=layout)  # type: ignore[call-overload]
        if self.device.type == "cpu" and not as_it_is:
            spare_padding(model)

    def replicate(self, module: nn.Module, devices: int, api: str) -> nn.Module:
        return CpuReplicas(module, devices)

    def join_group(self, store: Store, rank: int, world_size: int) -> None:
        dist.init_process_group(
            self.backend,
            store=store,
            rank=rank,
            world_size=world_size,
            timeout=_NEVER,
            device_id=None if self.device.index is None else self.device,
        )

    def distribute(self, module: nn.Module, *, find_unused: bool) -> DistributedDataParallel:
        # Only piece 0 updates buffers, so there is nothing to send before each forward pass.
        known = inspect.signature(DistributedDataParallel).parameters
        sync = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        options: dict[str, Any] = {sync: False, "find_unused_parameters": find_unused}
        return DistributedDataParallel(module, gradient_as_bucket_view=True, **options)


class CudaHardware(Hardware):
    """The job's GPUs on this machine, which are all that the rank can see."""

    # Check-ins go through gloo, so that they need not queue behind the GPU's work.
    backend = "cpu:gloo,cuda:nccl"

    def __init__(self, index: int, warn: Callable[[str, str], None]) -> None:
        self.device = torch.device("cuda", index)
        self._warn = warn

    def configure(self, *, deterministic: bool) -> None:
        if deterministic:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            # Under `warn_only`, the fused attention kernels keep a backward pass that varies.
            torch.backends.cuda.enable_flash_sdp(False)
            torch.backends.cuda.enable_mem_efficient_sdp(False)
            torch.backends.cuda.enable_cudnn_sdp(False)
        torch.cuda.set_device(self.device)
        torch.backends.cudnn.benchmark = not deterministic
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False

    def seed(self, seed: int) -> None:
        super().seed(seed)
        for generator in torch.cuda.default_generators:
            generator.manual_seed(seed)

    def now(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def seconds_since(self, moment: Moment) -> float:
        assert isinstance(moment, torch.cuda.Event)
        end = self.now()
        end.synchronize()
        return float(moment.elapsed_time(end)) / 1000

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def has_room_for(self, tensor: Tensor) -> bool:
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return tensor.nbytes <= free_bytes * _RESIDENT_SHARE_OF_FREE_MEMORY

    def place(self, model: nn.Module, *, replicated: bool, as_it_is: bool) -> None:
        # DataParallel flattens the weights to copy them, which undoes channels-last.
        super().place(model, replicated=replicated, as_it_is=as_it_is or replicated)

    def replicate(self, module: nn.Module, devices: int, api: str) -> nn.Module:
        wrapper = nn.DataParallel if api == "module" else FunctionalDataParallel
        return wrapper(module, device_ids=list(range(devices)))

    def join_group(self, store: Store, rank: int, world_size: int) -> None:
        free_bytes = shutil.disk_usage("/dev/shm").free
        if world_size > 1 and free_bytes < _SHARED_MEMORY_FOR_NCCL_BYTES:
            os.environ["NCCL_SHM_DISABLE"] = "1"
            self._warn(
                "small_shared_memory",
                f"/dev/shm has only {free_bytes // 2**20} MB free, so NCCL does without it, which "
                "may be slower. Give the worker more, for example with `--shm-size 2g`.",
            )
        super().join_group(store, rank, world_size)


class FunctionalDataParallel(nn.Module):
    def __init__(self, module: nn.Module, device_ids: Sequence[int]) -> None:
        super().__init__()
        self.module = module
        self.device_ids = device_ids

    def forward(self, *inputs: Tensor) -> Tensor:
        return data_parallel(self.module, inputs, self.device_ids)


def _keep_freed_memory() -> None:
    """By default glibc gives large tensors back to the kernel, and every step faults them in."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**30)
        # Older versions refuse more than 32 MB.
        if not mallopt(mmap_threshold, 2**28):
            mallopt(mmap_threshold, 2**25)
