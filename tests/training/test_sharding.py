"""`fsdp` and `activation_checkpointing`, beyond what test_contract.py holds every strategy to."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.support.cluster import on, ranks_of, wait_until, warnings_of
from tests.support.hub import repository, write_bert
from tests.support.language import as_lines, orders, write_language_model
from tests.support.own_code import own
from tests.support.plain_loop import (
    TOLERANCE,
    assert_matches_plain_loop,
    assert_same_result,
    losses_of,
    weights_of,
)
from tests.support.uploads import upload
from trainport_worker.training.saver import MAX_COPIED_BYTES

SHARDED = on("fsdp", 3)
SGD = {
    "dataset": {"name": "synthetic", "samples": 23, "features": 6, "classes": 3},
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.05},
    "max_grad_norm": 0.5,
    "schedule": "constant",
    "batch_size": 8,
    "micro_batch_size": 2,
    "epochs": 3,
    "seed": 1,
}
VALIDATED = SGD | {"dataset": SGD["dataset"] | {"samples": 60, "validation": 0.3}}


class Block(nn.Module):
    """Only some rows reach `rare`, and none `never`. Its output is a view."""

    def __init__(self, noisy):
        super().__init__()
        self.always, self.rare, self.never = (nn.Linear(7, 7) for _ in range(3))
        self.noise = nn.Sequential(*[nn.BatchNorm1d(7), nn.Dropout(0.3)] * noisy)

    def forward(self, x, is_rare):
        y = self.noise(self.always(x).tanh())
        if is_rare.any():
            y = y + is_rare * self.rare(x)
        return (x + y).view(-1, 7)


class Awkward(nn.Module):
    """It has a scalar, a matrix with fewer rows than ranks, and one that two blocks share."""

    def __init__(self, noisy=False):
        super().__init__()
        self.first, self.scale = nn.Linear(6, 7), nn.Parameter(torch.tensor(0.5))
        self.blocks = nn.ModuleList(Block(noisy) for _ in range(4))
        self.blocks[3].always.weight = self.blocks[2].always.weight
        self.head = nn.Sequential(nn.Linear(7, 2), nn.Tanh(), nn.Linear(2, 3))

    def forward(self, x):
        is_rare, x = x[:, :1] > 1.2, self.first(x)
        for block in self.blocks:
            x = F.leaky_relu_(block(x, is_rare))
        return self.head(x * self.scale)


class Routed(nn.Module):
    def __init__(self, named):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 3) for _ in range(2))
        if named:
            self.fsdp_blocks = []

    def forward(self, x):
        outputs = x.new_zeros(len(x), 3)
        for expert, rows in zip(self.experts, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            if rows.any():
                outputs[rows] = expert(x[rows])
        return outputs


class Discarding(nn.Module):
    """Every pass runs both blocks, and only some use what the second gives."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(6, 3) for _ in range(2))

    def forward(self, x):
        first, second = (block(x) for block in self.blocks)
        return first + second if (x[:, 0] > 0.5).any() else first


class Borrowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(6, 3), nn.Tanh())

    def forward(self, x):
        return self.blocks(x) + x @ self.blocks[0].weight.T


class Flattening(nn.GRU):
    """It moves its weights to new memory when asked to flatten them, as it would on a GPU."""

    @torch.no_grad()
    def flatten_parameters(self):
        for weights in self._flat_weights:
            weights.set_(weights.clone())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.head = Flattening(1, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.recurrent(x[..., None])[0][:, -1])


def overwriting():
    return nn.Sequential(nn.Linear(6, 6), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 3)))


def resume(cluster, job_id, changes):
    cluster.call("POST", f"/v1/jobs/{job_id}/resume", json=changes)
    job = cluster.wait(job_id)
    assert job["status"] == "succeeded", job["error"]
    return job


def test_a_users_model_with_tied_scalar_and_rarely_used_weights(cluster):
    job = cluster.run(SGD | SHARDED | {"model": own(Awkward, Block)})
    assert_matches_plain_loop(cluster, job, build=lambda _: Awkward())
    assert (job["placement"]["strategy"], job["placement"]["sharded"]) == ("ddp", True)


def test_ranks_that_run_different_blocks_are_told_how_to_go_on(cluster):
    failed = cluster.wait(cluster.submit(SGD | SHARDED | {"model": own(Routed, named=False)}))
    assert (failed["status"], failed["error"]["code"]) == ("failed", "invalid_model")
    assert "fsdp_blocks" in failed["error"]["message"]
    job = cluster.run(SGD | SHARDED | {"model": own(Routed, named=True)})
    assert_matches_plain_loop(cluster, job, build=lambda _: Routed(named=True))


@pytest.mark.parametrize("model", [Discarding, Borrowing])
def test_so_is_a_model_that_uses_a_block_unevenly_or_from_outside(cluster, model):
    failed = cluster.wait(cluster.submit(SGD | on("fsdp", 2) | {"model": own(model)}))
    assert failed["status"] == "failed"
    assert "fsdp_blocks" in failed["error"]["message"]


def test_a_recurrent_layer_goes_on_with_the_updated_weights(cluster):
    job = cluster.run(SGD | on("fsdp", 2) | {"model": own(Recurrent, Flattening)})
    assert_matches_plain_loop(cluster, job, build=lambda _: Recurrent())


def test_one_deterministic_rank_sums_the_gradients_of_rarely_used_weights(cluster):
    spec = SGD | on("fsdp", 1) | {"model": own(Awkward, Block), "deterministic": True}
    assert_matches_plain_loop(cluster, cluster.run(spec), build=lambda _: Awkward())


def test_a_job_may_leave_its_model_to_the_default(cluster):
    reply = cluster.call("POST", "/v1/jobs?dry_run=true", json=SGD | SHARDED)
    assert reply.json()["spec"]["model"]["name"] == "linear"


@pytest.mark.parametrize("strategy", ["dp", "ddp", "fsdp"])
def test_recomputing_changes_no_weight_despite_dropout_and_batch_norm(cluster, strategy):
    spec = VALIDATED | on(strategy, 2) | {"model": own(Awkward, Block, noisy=True)}
    spec |= {"micro_batch_size": 4}
    if strategy == "dp":  # Its threads draw in any order.
        spec["model"] = own(Awkward, Block)
    job = cluster.run(spec | {"activation_checkpointing": True})
    assert_same_result(cluster, job, cluster.run(spec))
    assert not warnings_of(job)


def test_a_block_that_overwrites_its_input_cannot_be_recomputed_and_hears_why(cluster):
    spec = SGD | {"model": own(overwriting), "activation_checkpointing": True}
    assert "inplace=False" in cluster.wait(cluster.submit(spec))["error"]["message"]


def test_a_model_with_nothing_to_recompute_says_so(cluster):
    job = cluster.run(SGD | {"model": "mlp", "activation_checkpointing": True})
    assert [warning["code"] for warning in job["warnings"]] == ["nothing_to_recompute"]


def test_a_checkpoint_moves_between_any_ranks_and_strategies_with_its_best_weights(cluster):
    spec = VALIDATED | {"model": {"name": "mlp", "hidden": [16, 5], "batch_norm": True}}
    # Its best validation is early, so the best weights must survive every move.
    spec |= {"optimizer": {"name": "adamw", "lr": 0.3}, "micro_batch_size": 4, "epochs": 8}
    calm, job = cluster.run(spec), cluster.run(spec | SHARDED | {"epochs": 4})
    for epochs, placed in enumerate([on("fsdp", 2), on("single", 1), SHARDED, on("ddp", 2)], 5):
        job = resume(cluster, job["id"], placed | {"epochs": epochs})
    assert job["best"]["epoch"] == calm["best"]["epoch"] < 7
    torch.testing.assert_close(losses_of(job), losses_of(calm), rtol=0, atol=1e-3)
    for name in ("model.safetensors", "last.safetensors"):
        moved, wanted = (weights_of(cluster, each, name) for each in (job, calm))
        # BatchNorm cancels the bias before it, whose gradient is then noise that Adam scales up.
        matrices = [key for key, tensor in wanted.items() if tensor.dim() > 1]
        assert moved.keys() == wanted.keys()
        for key in matrices:
            torch.testing.assert_close(moved[key], wanted[key], rtol=0, atol=1e-2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_rounds_and_overflows_as_on_one_device(cluster, precision):
    # The first steps overflow in fp16, and some ranks have no row of the last layer.
    spec = SGD | {"model": {"name": "mlp", "hidden": [8]}, "precision": precision, "epochs": 6}
    spec |= {"dataset": {"name": "synthetic", "samples": 23, "features": 6}}
    assert_same_result(cluster, cluster.run(spec | SHARDED), cluster.run(spec))


def test_deterministic_weights_are_identical_on_any_number_of_ranks(cluster):
    spec = {
        "model": "small_cnn",
        "dataset": {"name": "fashion_mnist", "limit": 40, "image_size": 12, "augment": True},
        "optimizer": "adamw",
        "max_grad_norm": 0.5,
        "batch_size": 16,
        "micro_batch_size": 4,
        "epochs": 2,
        "deterministic": True,
        "seed": 1,
    }
    one, three = (cluster.run(spec | on("fsdp", ranks)) for ranks in (1, 3))
    for name in ("model.safetensors", "last.safetensors"):
        assert cluster.artifact(one["id"], name) == cluster.artifact(three["id"], name)


def test_weights_too_large_to_copy_are_saved_whole_and_as_of_their_step(cluster):
    width = math.isqrt(MAX_COPIED_BYTES // 4) + 1
    spec = VALIDATED | {"model": {"name": "mlp", "hidden": [width] * 2, "batch_norm": True}}
    spec |= {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 21, "micro_batch_size": 21}
    calm = cluster.run(spec)
    job_id = cluster.submit(spec | {"checkpoint_every_seconds": 0.1, "tags": ["spy:dawdle"]})
    wait_until(lambda: cluster.job(job_id)["checkpoint"], "a checkpoint")
    ranks_of(cluster.workers[0])[0].kill()
    job = cluster.wait(job_id)
    assert job["attempt"] == 2
    for name in ("model.safetensors", "last.safetensors"):
        assert cluster.artifact(job_id, name) == cluster.artifact(calm["id"], name)


def in_bf16(folder, auto_class):
    auto_class.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)


@pytest.fixture(scope="module")
def chats(cluster):
    return {"id": upload(cluster, as_lines(orders(20))), "validation": 0.25}


@pytest.mark.parametrize(
    ("family", "lora", "settings"),
    [
        # It has tied embeddings, and a scale that it rounds to the type that it is loaded in.
        ("gemma3_text", None, {"tie_word_embeddings": True}),
        ("llama", {"rank": 2}, {}),
        # Its convolution rules out packing.
        ("lfm2", None, {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_a_language_model_stored_in_bf16_trains_as_on_one_device(
    cluster, chats, family, lora, settings
):
    write_language_model(folder := repository(cluster, f"sharded-{family}"), family, **settings)
    in_bf16(folder, transformers.AutoModelForCausalLM)
    model = {"name": "huggingface", "repo": f"tests/sharded-{family}", "lora": lora}
    spec = SGD | {"model": model, "dataset": chats, "precision": "fp32", "epochs": 1}
    sharded = SHARDED | {"activation_checkpointing": True}
    job, single = cluster.run(spec | sharded), cluster.run(spec)
    assert_same_result(cluster, job, single)
    assert warnings_of(job) == warnings_of(single)
    assert ("not_packed" in str(job["warnings"])) == (family == "lfm2")
    if family == "lfm2":  # A resume must find that out again.
        longer = cluster.run(spec | {"epochs": 2})
        for begun in (job, single):
            assert_same_result(cluster, resume(cluster, begun["id"], {"epochs": 2}), longer)
    else:
        heir = SGD | {"init_from": job["id"], "dataset": chats, "precision": "fp32", "epochs": 1}
        assert_same_result(cluster, cluster.run(heir | sharded), cluster.run(heir))


@pytest.fixture(scope="module")
def reviews(cluster):
    rows = "".join(f"the {'film ' * (n % 4)}{w},{w}\n" for n in range(9) for w in ("good", "bad"))
    return {"id": upload(cluster, f"text,y\n{rows}".encode()), "target": "y", "text": "text"}


def test_a_decoder_as_a_classifier_is_recomputed_without_its_cache(cluster, reviews):
    write_language_model(repository(cluster, "decoder"))
    model = {"name": "huggingface", "repo": "tests/decoder"}
    spec = SGD | {"model": model, "dataset": reviews, "epochs": 1}
    job = cluster.run(spec | {"activation_checkpointing": True})
    assert_same_result(cluster, job, cluster.run(spec))


@pytest.mark.parametrize("options", [{}, {"lora": {"rank": 2}}, {"freeze": True}])
def test_a_hub_classifier_gets_the_same_fresh_head_as_on_one_device(cluster, reviews, options):
    write_bert(folder := repository(cluster, "sharded-bert"))
    in_bf16(folder, transformers.AutoModel)
    model = {"name": "huggingface", "repo": "tests/sharded-bert"} | options
    spec = SGD | {"model": model, "dataset": reviews, "epochs": 1}
    job, single = cluster.run(spec | SHARDED), cluster.run(spec)
    torch.testing.assert_close(weights_of(cluster, job), weights_of(cluster, single), **TOLERANCE)


def test_quantised_weights_and_scripts_are_refused_with_the_reason(cluster, chats, reviews):
    model = {"name": "huggingface", "repo": "tests/any", "lora": True, "quantize": "nf4"}
    for spec, words in [
        ({"model": model, "dataset": chats}, "model.quantize"),
        ({"model": model, "dataset": reviews, "parallel": "dp"}, "dp cannot run with `model.quan"),
        ({"script": {"code": "pass"}}, "torchrun"),
    ]:
        reply = cluster.http.post("/v1/jobs", json=SHARDED | spec)
        assert reply.status_code == 422
        assert words in reply.text
