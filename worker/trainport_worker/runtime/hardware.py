"""A rank's devices. What is asked of CUDA, cuDNN and NCCL is asked here."""

import ctypes
import os
import shutil
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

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

    def configure(self, *, deterministic: bool, tf32: bool = False, large: bool = False) -> None:
        _tune_malloc(keep_freed=not large)

    def expect_varying_shapes(self) -> None:
        """The inputs' sizes will differ from one micro-batch to the next."""

    def seed(self, seed: int) -> None:
        # `torch.manual_seed` also walks every other backend, too slowly for each micro-batch.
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

    def join_group(self, store: Store, rank: int, world_size: int) -> None:
        dist.init_process_group(
            self.backend,
            store=store,
            rank=rank,
            world_size=world_size,
            timeout=_NEVER,
            device_id=None if self.device.index is None else self.device,
        )


class CudaHardware(Hardware):
    """The job's GPUs on this machine, which are all that the rank can see."""

    # Check-ins go through gloo, so that they need not queue behind the GPU's work.
    backend = "cpu:gloo,cuda:nccl"

    def __init__(self, index: int, warn: Callable[[str, str], None]) -> None:
        self.device = torch.device("cuda", index)
        self._warn = warn

    def configure(self, *, deterministic: bool, tf32: bool = False, large: bool = False) -> None:
        if deterministic:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            # Under `warn_only`, the fused attention kernels keep a backward pass that varies.
            torch.backends.cuda.enable_flash_sdp(False)
            torch.backends.cuda.enable_mem_efficient_sdp(False)
            torch.backends.cuda.enable_cudnn_sdp(False)
        torch.cuda.set_device(self.device)
        torch.backends.cudnn.benchmark = not deterministic
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32

    def expect_varying_shapes(self) -> None:
        # Both would plan anew for each shape, which takes longer than many steps.
        torch.backends.cudnn.benchmark = False
        torch.backends.cuda.enable_cudnn_sdp(False)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        # This also has cuDNN draw the dropout state of its recurrent layers anew.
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

    def join_group(self, store: Store, rank: int, world_size: int) -> None:
        # NCCL's watchdog would abort the process: after 8 minutes in a stuck call, which is sooner
        # than the agent names the stall, and at a CUDA error, before the rank can report it.
        os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
        os.environ.setdefault("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
        free_bytes = shutil.disk_usage("/dev/shm").free
        if world_size > 1 and free_bytes < _SHARED_MEMORY_FOR_NCCL_BYTES:
            os.environ["NCCL_SHM_DISABLE"] = "1"
            self._warn(
                "small_shared_memory",
                f"/dev/shm has only {free_bytes // 2**20} MB free, so NCCL does without it, which "
                "may be slower. Give the worker more, for example with `--shm-size 2g`.",
            )
        super().join_group(store, rank, world_size)


def _tune_malloc(*, keep_freed: bool) -> None:
    """Memory that goes back to the kernel is faulted in again at every step. But if it is kept,
    the tensors that a large job frees leave holes of up to twice what it has in use."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**30 if keep_freed else 2**25)
        # Older versions refuse more than 32 MB.
        if not mallopt(mmap_threshold, 2**28 if keep_freed else 2**21):
            mallopt(mmap_threshold, 2**25)
