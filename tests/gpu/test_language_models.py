"""Packing, half precision and quantised layers on a GPU, held to plain transformers on a CPU."""

import pytest
import torch
import transformers

from tests.gpu.devices import two_gpus
from tests.support.cluster import on
from tests.support.hub import repository
from tests.support.language import as_lines, orders, plain_losses, preferences, write_language_model
from tests.support.uploads import upload

pytestmark = pytest.mark.gpu
pytest.importorskip("peft")
ROWS = orders(16)
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.05}


@pytest.fixture(scope="module")
def job(gpus):
    write_language_model(repository(gpus, "llama"), **SIZES)
    return {
        "model": {"name": "huggingface", "repo": "tests/llama", "lora": True},
        "dataset": {"id": upload(gpus, as_lines(ROWS)), "validation": 0},
        "optimizer": {"lr": 0.003},
        "batch_size": len(ROWS),
        "epochs": 20,
        "seed": 1,
    }


@pytest.mark.parametrize(
    ("precision", "quantize", "tolerance"),
    [("fp32", None, 1e-4), ("auto", None, 0.02), ("auto", "nf4", 0.1), ("auto", "int8", 0.05)],
)
def test_the_first_loss_is_the_models_own_and_it_falls(gpus, job, precision, quantize, tolerance):
    if quantize:
        pytest.importorskip("bitsandbytes")
    done = gpus.run(job | {"precision": precision, "model": job["model"] | {"quantize": quantize}})
    folder = repository(gpus, "llama")
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    wanted = torch.cat([plain_losses(plain, folder, row["messages"]) for row in ROWS]).mean().item()
    assert done["losses"][0]["loss"] == pytest.approx(wanted, abs=tolerance)
    assert done["losses"][-1]["loss"] < 0.8 * wanted
    assert not done["warnings"]


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=two_gpus)])
def test_deterministic_dpo_resumes_exactly(gpus, job, devices):
    spec = job | {"dataset": upload(gpus, as_lines(preferences(40))), "deterministic": True}
    spec |= {"schedule": "constant", "max_steps": 6}
    job_id = gpus.run(spec | {"max_steps": 2})["id"]
    gpus.call("POST", f"/v1/jobs/{job_id}/resume", json={"max_steps": 6} | on("ddp", devices))
    assert gpus.wait(job_id)["status"] == "succeeded"
    calm = gpus.artifact(gpus.run(spec)["id"], "last.safetensors")
    assert gpus.artifact(job_id, "last.safetensors") == calm
