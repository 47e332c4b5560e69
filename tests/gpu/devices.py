"""The devices of these tests. With GPU_REHEARSAL=1, two CPU slots stand in for GPUs."""

import os

import pytest
import torch

REHEARSAL = bool(os.environ.get("GPU_REHEARSAL"))
DEVICE = "cpu" if REHEARSAL else "cuda"
COUNT = 2 if REHEARSAL else min(2, torch.cuda.device_count())

two_gpus = pytest.mark.skipif(COUNT < 2, reason="needs two GPUs")
real_gpu = pytest.mark.skipif(REHEARSAL, reason="cannot be rehearsed")
