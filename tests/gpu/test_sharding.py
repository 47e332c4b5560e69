"""`fsdp` and recomputation on GPUs, held to an unsharded run on one of them."""

import pytest
import torch
from torch import nn

from tests.gpu.devices import two_gpus
from tests.support.cluster import on
from tests.support.hub import repository
from tests.support.language import as_lines, orders, write_language_model
from tests.support.own_code import own
from tests.support.plain_loop import losses_of, weights_of
from tests.support.uploads import upload

pytestmark = pytest.mark.gpu
pytest.importorskip("peft")
every_count = pytest.mark.parametrize("devices", [1, pytest.param(2, marks=two_gpus)])


@pytest.fixture(scope="module")
def job(gpus):
    write_language_model(repository(gpus, "sharded"), initializer_range=0.05)
    return {
        "model": {"name": "huggingface", "repo": "tests/sharded"},
        "dataset": {"id": upload(gpus, as_lines(orders(20))), "validation": 0.2},
        "optimizer": {"lr": 0.003},
        "schedule": "constant",
        "batch_size": 8,
        "micro_batch_size": 2,
        "epochs": 4,
        "seed": 1,
    }


@every_count
@pytest.mark.parametrize(("precision", "lora"), [("fp32", None), ("fp16", None), ("auto", True)])
def test_the_losses_are_those_of_one_device(gpus, job, devices, precision, lora):
    spec = job | {"precision": precision, "model": job["model"] | {"lora": lora}}
    sharded = gpus.run(spec | on("fsdp", devices) | {"activation_checkpointing": True})
    tolerance = 1e-3 if precision == "fp32" else 0.03
    assert losses_of(sharded) == pytest.approx(losses_of(gpus.run(spec)), rel=tolerance)


def test_an_adapter_starts_as_under_fsdp_which_draws_it_on_the_cpu(gpus, job):
    spec = job | {"model": job["model"] | {"lora": True}, "optimizer": {"lr": 0}, "epochs": 1}
    single, sharded = (weights_of(gpus, gpus.run(spec | how)) for how in ({}, on("fsdp", 1)))
    torch.testing.assert_close(single, sharded, rtol=0, atol=0)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.GRU(width, 8, batch_first=True) for width in (1, 8))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = x[..., None]
        for layer in self.layers:
            x, _ = layer(x)
        return self.head(x[:, -1])


@every_count
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_recurrent_layers_learn_as_on_one_device(gpus, job, devices, precision):
    dataset = {"name": "synthetic", "samples": 64, "features": 3, "classes": 3}
    spec = job | {"model": own(Recurrent), "dataset": dataset, "precision": precision}
    spec |= {"optimizer": {"name": "adamw", "lr": 0.03}}
    sharded = gpus.run(spec | on("fsdp", devices))
    assert losses_of(sharded) == pytest.approx(losses_of(gpus.run(spec)), rel=0.03)


@every_count
def test_a_deterministic_job_resumes_exactly_on_other_devices(gpus, job, devices):
    spec = job | on("fsdp", 1) | {"deterministic": True}
    job_id = gpus.run(spec | {"epochs": 2})["id"]
    gpus.call("POST", f"/v1/jobs/{job_id}/resume", json={"epochs": 4} | on("fsdp", devices))
    assert gpus.wait(job_id)["status"] == "succeeded"
    calm = gpus.artifact(gpus.run(spec)["id"], "last.safetensors")
    assert gpus.artifact(job_id, "last.safetensors") == calm
