"""Where cuBLAS, cuDNN and NCCL do not behave as their counterparts on a CPU."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.gpu.devices import COUNT, DEVICE, REHEARSAL, real_gpu, two_gpus
from tests.support.cluster import TINY_JOB, on
from tests.support.own_code import own
from tests.support.plain_loop import weights_of
from trainport_worker.runtime.group import RankGroup

pytestmark = pytest.mark.gpu
RANKS = [1, pytest.param(2, marks=two_gpus)]
JOB = {
    "dataset": {"name": "synthetic", "samples": 32, "features": 8, "classes": 2, "validation": 0},
    "optimizer": {"name": "sgd", "lr": 0.1},
    "schedule": "constant",
    "batch_size": 8,
    "epochs": 1,
    "seed": 1,
}
# fp32 errs by about 1e-7 and TF32, with its ten bits, by about 3e-4.
TF32_ERROR = 5e-5


def printed_on_the_device(cluster, job, word):
    """What the job's model printed after `WORD DEVICE`. The check may have run on a CPU."""
    found = re.findall(rf"{word} {DEVICE} (.*)", cluster.logs(job["id"]))
    assert found
    return found


class Rounding(nn.Linear):
    def forward(self, x):
        for name, operation, shapes in (
            ("matmul", torch.matmul, [(256, 256), (256, 256)]),
            ("conv", F.conv2d, [(8, 64, 16, 16), (64, 64, 3, 3)]),
        ):
            operands = [torch.randn(shape, device=x.device) for shape in shapes]
            exact = operation(*(operand.double() for operand in operands))
            print(name, x.device.type, float((operation(*operands) - exact).norm() / exact.norm()))
        return super().forward(x)


def errors_of(cluster, options):
    job = cluster.run(JOB | {"model": own(Rounding, in_features=8, out_features=2)} | options)
    return [float(printed_on_the_device(cluster, job, name)[-1]) for name in ("matmul", "conv")]


@pytest.mark.parametrize("options", [{"precision": "fp32"}, {"deterministic": True}], ids=str)
def test_a_named_fp32_and_a_deterministic_job_are_strict(gpus, options):
    assert max(errors_of(gpus, options)) < TF32_ERROR


@real_gpu
@pytest.mark.parametrize("options", [{}, {"precision": "tf32"}], ids=str)
def test_tf32_is_the_default_on_a_gpu_that_has_it(gpus, options):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    matmul, _ = errors_of(gpus, options)  # cuDNN may find a convolution without TF32 faster.
    assert TF32_ERROR < matmul < 2e-3


class Attending(nn.Module):
    """Each pass attends over a new length, with a mask and without."""

    def __init__(self):
        super().__init__()
        self.widen, self.head, self.length = nn.Linear(8, 4 * 64), nn.Linear(64, 2), 16

    def forward(self, x):
        self.length += 7
        heads = self.widen(x).view(-1, 4, 1, 64).repeat(1, 1, self.length, 1)
        mask = torch.ones(self.length, self.length, dtype=torch.bool, device=x.device).tril()
        for options in ({"is_causal": True}, {"attn_mask": mask}):
            heads = F.scaled_dot_product_attention(heads, heads, heads, **options)
            if heads.grad_fn:
                print("kernel", x.device.type, heads.grad_fn.name())
        return self.head(heads.mean((1, 2)))


def test_attention_is_fused_but_not_by_cudnn_which_plans_anew_for_each_length(gpus):
    job = gpus.run(JOB | {"model": own(Attending), "precision": "auto"})
    for kernel in printed_on_the_device(gpus, job, "kernel"):
        assert re.match("ScaledDotProduct(Flash|Efficient)Attention", kernel)


class WithTransposedBuffer(nn.Linear):
    def __init__(self):
        super().__init__(8, 2)
        self.register_buffer("mixing", torch.arange(64.0).view(8, 8).T / 64)

    def forward(self, x):
        return super().forward(x @ self.mixing)


@pytest.mark.parametrize("ranks", RANKS)
def test_a_buffer_that_is_not_contiguous_trains_and_keeps_its_values(gpus, ranks):
    job = gpus.run(JOB | on("ddp", ranks) | {"model": own(WithTransposedBuffer)})
    assert torch.equal(weights_of(gpus, job)["mixing"], WithTransposedBuffer().mixing)


def test_the_broadcast_takes_tensors_that_are_not_contiguous():
    """A job of one rank broadcasts nothing, so this is how one GPU can show it."""
    square = torch.arange(64.0, device=DEVICE).view(8, 8)
    views = [square.clone().T, square.clone()[:, ::2]]
    backend = "gloo" if REHEARSAL else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        RankGroup(rank=0, size=2).copy_from_leader_(views)
        torch.testing.assert_close(views, [square.T, square[:, ::2]], rtol=0, atol=0)
    finally:
        dist.destroy_process_group()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 16, num_layers=2, dropout=0.5, batch_first=True)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 4, 2))[0][:, -1])


@pytest.mark.parametrize("ranks", RANKS)
def test_the_dropout_of_an_lstm_resumes_exactly(gpus, ranks):
    spec = JOB | {"model": own(Recurrent), "deterministic": True, "micro_batch_size": 4}
    job_id = gpus.run(spec)["id"]
    gpus.call("POST", f"/v1/jobs/{job_id}/resume", json={"epochs": 2} | on("ddp", ranks))
    assert gpus.wait(job_id)["status"] == "succeeded"
    calm = gpus.artifact(gpus.run(spec | {"epochs": 2})["id"], "last.safetensors")
    assert gpus.artifact(job_id, "last.safetensors") == calm


def test_a_hung_rank_is_named_by_the_stall_limit_and_not_ended_by_nccls_watchdog(gpus):
    """Only with two GPUs does a rank wait in a collective meanwhile."""
    hanging = {"epochs": 100, "tags": [f"spy:hang_here:{COUNT - 1}"]}
    limit = {"stall_seconds": 3 if REHEARSAL else 12}
    job = gpus.wait(gpus.submit(TINY_JOB | on("ddp", COUNT) | hanging | limit))
    assert (job["error"]["code"], len(job["attempts"])) == ("stalled", 1)
    assert re.search(r" in hang_here", gpus.logs(job["id"]))
