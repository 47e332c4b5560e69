"""A real worker, with eight imaginary cards of 80 GB, traces real models."""

import json

import pytest
import torch
import torchvision
from torch import nn

from tests.support import language
from tests.support.cluster import TINY_JOB, Cluster, on, wait_until
from tests.support.fake_gpus import FakeGpus
from tests.support.own_code import own

GB = 10**9
LLAMA = {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 128_256}
LLAMA |= {"max_position_embeddings": 8192, "tie_word_embeddings": False}
SHAPES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "70b": {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its data root has the two large models, with no weights."""
    root = tmp_path_factory.mktemp("root")
    for name, shape in SHAPES.items():
        language.write_language_model(root / name)
        (root / name / "model.safetensors").unlink()
        settings = json.loads((root / name / "config.json").read_text()) | LLAMA | shape
        settings["num_attention_heads"] = shape["hidden_size"] // 128
        (root / name / "config.json").write_text(json.dumps(settings))
    with Cluster(tmp_path_factory.mktemp("cluster"), allow_code=True) as running:
        gpus = FakeGpus(root / "gpus", 8, 80 * GB)
        running.add_worker(allow_code=True, data_root=root, **gpus.options())
        long = {"messages": [language.user("hi"), language.assistant("soup " * 3000)]}
        files = {"file": language.as_lines([*language.orders(15), long])}
        chats = running.call("POST", "/v1/datasets?wait=60", files=files).json()["id"]
        running.chats = {"id": chats, "validation": 0}
        yield running


def dry_run(cluster, spec):
    def in_time():
        found = cluster.call("POST", "/v1/jobs?dry_run=true", json=spec).json()
        return "try again" not in str(found["warnings"]) and found

    return wait_until(in_time, "the estimate", timeout=150)


def tuning(cluster, repo, **model):
    model |= {"name": "huggingface", "repo": repo}
    return {"model": model, "dataset": cluster.chats}


def test_an_mlps_parts_are_what_arithmetic_gives(cluster):
    dataset = {"name": "synthetic", "samples": 10_000, "features": 100}
    spec = {"model": {"name": "mlp", "hidden": [1000] * 6}, "dataset": dataset, "batch_size": 4096}
    weights = 4 * (101 * 1000 + 5 * 1001 * 1000 + 1001)
    found = dry_run(cluster, spec)["memory"]
    assert [found[part] / weights for part in ("weights", "gradients", "optimizer")] == [1, 1, 2]
    # Each layer keeps its output, and the backward pass has two gradients of that size at once.
    assert found["activations"] == pytest.approx(4 * 4096 * 1000 * (6 + 2), rel=0.05)
    assert (found["fits"], found["advice"], found["strategy"]) == (True, [], "single")
    assert dry_run(cluster, spec | {"optimizer": "sgd"})["memory"]["optimizer"] == 0
    assert dry_run(cluster, spec | on("fsdp", 2))["memory"]["optimizer"] == weights


def test_a_resnet_keeps_what_autograd_saves_and_needs_no_download(cluster):
    model, saved = torchvision.models.resnet50(num_classes=10), {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        outputs = model(torch.zeros(2, 3, 96, 96))
    weights = {each.data_ptr() for each in model.parameters()}
    for_a_row = sum(size for key, size in saved.items() if key not in weights) / len(outputs)
    spec = {"model": "resnet50", "dataset": {"name": "cifar10", "image_size": 96}, "batch_size": 64}
    plain = dry_run(cluster, spec)["memory"]["activations"]
    assert plain == pytest.approx(64 * for_a_row, rel=0.1)
    recomputing = dry_run(cluster, spec | {"activation_checkpointing": True})["memory"]
    assert 0.2 < recomputing["activations"] / plain < 0.6


class Wide(nn.Module):
    def __init__(self, in_features, branches=False):
        super().__init__()
        self.first = nn.Linear(in_features, 500) if branches else nn.LazyLinear(500)
        self.spare, self.last = nn.Linear(500, 500), nn.Linear(500, 1)
        self.branches = branches

    def forward(self, x):
        if self.branches and x.sum() > 0:
            x = -x
        return self.last(self.first(x).relu())


def test_a_users_model_is_traced_if_it_can_be_and_weighed_if_not(cluster):
    traced = dry_run(cluster, TINY_JOB | {"model": own(Wide)})
    assert traced["memory"]["weights"] == 4 * traced["check"]["parameters"]
    assert traced["memory"]["gradients"] == 4 * (11 * 500 + 501)
    assert traced["memory"]["activations"] > 4 * 100 * 500
    weighed = dry_run(cluster, TINY_JOB | {"model": own(Wide, branches=True)})["memory"]
    assert (weighed["weights"], weighed["activations"]) == (traced["memory"]["weights"], None)


class Peeking(nn.Linear):
    def __init__(self, in_features):
        super().__init__(in_features, 1)
        self.largest = self.weight.max().item()


def test_a_model_that_cannot_be_built_without_numbers_leaves_a_warning(cluster):
    found = dry_run(cluster, TINY_JOB | {"model": own(Peeking)})
    assert [each["code"] for each in found["warnings"]] == ["memory_not_estimated"]
    assert (found["memory"], found["check"]["parameters"]) == (None, 11)


def test_all_of_8b_is_refused_on_one_card_and_sharded_on_eight(cluster):
    spec = tuning(cluster, "8b")
    alone = dry_run(cluster, spec)["memory"]
    assert (alone["weights"], alone["fits"]) == (pytest.approx(4 * 8.03e9, rel=0.01), False)
    job = cluster.wait(cluster.submit(spec))
    assert (job["status"], job["error"]["code"], job["attempt"]) == ("failed", "out_of_memory", 0)
    for advice in ("fsdp", "model.lora"):
        assert advice in job["error"]["message"]

    spec["parallel"] = {"devices": 8}
    found = dry_run(cluster, spec)["memory"]
    assert (found["fits"], found["strategy"], found["devices"]) == (True, "fsdp", 8)
    assert found["optimizer"] == pytest.approx(8.03e9, rel=0.01)
    job = cluster.wait(cluster.submit(spec))  # It starts, and then finds no weights.
    assert job["placement"]["sharded"]
    assert "fitted_to_memory" in [warning["code"] for warning in job["warnings"]]


def test_70b_takes_an_adapter_sharded_or_quantised(cluster):
    spec = tuning(cluster, "70b", lora=True)
    found = dry_run(cluster, spec | {"parallel": {"devices": 8}})["memory"]
    assert (found["fits"], found["strategy"]) == (True, "fsdp")
    assert 2 * 70.5e9 / 8 < found["weights"] < 30 * GB
    alone = dry_run(cluster, spec)["memory"]
    assert alone["weights"] == pytest.approx(2 * 70.55e9, rel=0.01)
    # Of 2,048 tokens, each of the 80 blocks keeps at least its feed-forward layer's three parts.
    assert alone["activations"] > 80 * 2048 * 3 * 28_672 * 2
    assert any("model.quantize to nf4" in advice for advice in alone["advice"])
    quantised = dry_run(cluster, tuning(cluster, "70b", lora=True, quantize="nf4"))["memory"]
    assert (quantised["fits"], quantised["activation_checkpointing"]) == (True, True)
    assert 40 * GB < quantised["weights"] < 45 * GB
