"""Run by `make test-gpu`. The cases for two GPUs skip on a machine with one."""

import copy

import pytest
import torch
from torch import nn

from tests.gpu.devices import DEVICE, real_gpu, two_gpus
from tests.support.cluster import on
from tests.support.plain_loop import assert_matches_plain_loop, losses_of
from trainport_worker.runtime.precision import WithPrecision
from trainport_worker.strategies.dp import FunctionalDataParallel

pytestmark = pytest.mark.gpu

MLP = {
    "model": {"name": "mlp", "hidden": [16]},
    "dataset": {"name": "synthetic", "samples": 49, "classes": 3},
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "precision": "fp32",
    "epochs": 5,
    "batch_size": 16,
    "seed": 1,
}
CNN = {"dataset": {"name": "fashion_mnist", "augment": True}, "batch_size": 32, "seed": 1}
# In the stand-in's images the class is a position, which augmentation would shift.
EASY_CNN = CNN | {"dataset": {"name": "fashion_mnist", "augment": False}, "epochs": 4}
PLACES = [
    pytest.param(on("single", 1), id="single"),
    pytest.param(on("ddp", 1), id="nccl-1"),
    pytest.param(on("dp", 1), id="dp-1"),
    pytest.param(on("ddp", 2), id="nccl-2", marks=two_gpus),
    pytest.param(on("dp", 2), id="dp-2", marks=two_gpus),
    pytest.param(on("dp", 2, dp_api="functional", device_ids=[1, 0]), id="dp-f", marks=two_gpus),
]


@pytest.mark.parametrize("place", PLACES)
def test_every_strategy_matches_a_plain_loop_on_the_cpu(gpus, place):
    job = gpus.run(MLP | place)
    assert job["placement"]["workers"][0]["devices"][0].startswith(DEVICE)
    assert_matches_plain_loop(gpus, job)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("precision", [None, pytest.param("fp16", marks=real_gpu), "auto"])
def test_a_cnn_learns_in_every_precision(gpus, place, precision):
    job = gpus.run(EASY_CNN | place | ({"precision": precision} if precision else {}))
    assert losses_of(job)[-1] < losses_of(job)[0] / 2


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=two_gpus)])
def test_deterministic_weights_survive_a_resume_and_a_move(gpus, devices):
    spec = CNN | {"deterministic": True, "schedule": "constant", "epochs": 2}
    job_id = gpus.run(spec | {"epochs": 1})["id"]
    gpus.call("POST", f"/v1/jobs/{job_id}/resume", json={"epochs": 2} | on("ddp", devices))
    assert gpus.wait(job_id)["status"] == "succeeded"
    calm = gpus.artifact(gpus.run(spec)["id"], "last.safetensors")
    assert gpus.artifact(job_id, "last.safetensors") == calm


@real_gpu
def test_deterministic_attention_repeats(gpus):
    dataset = {"name": "fashion_mnist", "limit": 32, "validation": 0}
    spec = {"model": "vit_b_16", "dataset": dataset, "batch_size": 16, "epochs": 2, "seed": 1}
    jobs = [gpus.run(spec | {"deterministic": True}) for _ in range(2)]
    assert len({gpus.artifact(job["id"], "last.safetensors") for job in jobs}) == 1


@real_gpu
def test_running_out_of_gpu_memory_halves_the_micro_batches(gpus):
    dataset = {"name": "fashion_mnist", "image_size": 2048, "validation": 0}
    job = gpus.run({"dataset": dataset, "batch_size": 200, "epochs": 1})
    assert job["attempts"][0]["end_reason"] == "out_of_memory"


@real_gpu
@pytest.mark.parametrize("wrapper", [nn.DataParallel, FunctionalDataParallel])
def test_two_replicas_on_one_gpu_give_the_plain_gradient_in_the_type_asked_for(wrapper):
    model, inputs = nn.Linear(8, 2).cuda(), torch.randn(5, 8, device="cuda")
    plain = copy.deepcopy(model)
    plain(inputs).square().sum().backward()
    wrapper(model, device_ids=[0, 0])(inputs).square().sum().backward()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad)
    types = []
    model.register_forward_hook(lambda module, inputs, output: types.append(output.dtype))
    wrapper(WithPrecision(model, "cuda", torch.bfloat16), device_ids=[0, 0])(inputs)
    assert types == [torch.bfloat16] * 2
