"""From a file of chats to an answer, in real processes, held to plain transformers and PEFT."""

import io
import json
import sys
import tarfile

import peft
import pytest
import torch
import transformers

from tests.packaging.test_examples import EXAMPLES, execute
from tests.support.cluster import on, ranks_of, wait_until, warnings_of
from tests.support.hub import COMMIT, repository, write_bert
from tests.support.language import (
    BRACKETS,
    CHATML,
    SYSTEM,
    as_lines,
    assistant,
    orders,
    plain_answer,
    plain_losses,
    preferences,
    user,
    write_language_model,
)
from tests.support.plain_loop import assert_same_result, weights_of
from tests.support.uploads import predict, reviews, upload

VALIDATION = [row for row in orders(20, seed=1) if row not in orders(64)][:6]
QUESTION = [SYSTEM, user("table 3 wants rice")]
ANSWER = "one rice with pleasure"
QUICKLY = {"optimizer": {"lr": 0.01}, "epochs": 12, "precision": "fp32", "seed": 1}


@pytest.fixture(scope="module")
def chats(cluster):
    return {
        "id": upload(cluster, as_lines(orders(64))),
        "validation": upload(cluster, as_lines(VALIDATION)),
    }


def hub_model(cluster, name, lora=True, **options):
    """The part of a spec for a new repository, and its folder."""
    folder = repository(cluster, name)
    write_language_model(folder, **options)
    return {"name": "huggingface", "repo": f"tests/{name}", "lora": lora}, folder


@pytest.fixture(scope="module")
def llama(cluster):
    return hub_model(cluster, "llama")


@pytest.fixture(scope="module")
def tuned(cluster, chats, llama):
    return cluster.run({"model": llama[0], "dataset": chats} | QUICKLY | on("ddp", 2))


def with_adapter(cluster, job, base, folder):
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        (folder / name).write_bytes(cluster.artifact(job["id"], name))
    return peft.PeftModel.from_pretrained(base, folder)


def merged(cluster, job, folder):
    with tarfile.open(
        fileobj=io.BytesIO(cluster.artifact(job["id"], "huggingface.tar"))
    ) as archive:
        archive.extractall(folder, filter="data")
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def validation_loss(model, folder):
    return torch.cat([plain_losses(model, folder, row["messages"]) for row in VALIDATION]).mean()


def answer(cluster, job, **options):
    (row,) = predict(cluster, job, [{"messages": QUESTION}], **options)
    return row["prediction"], row["finish_reason"]


def test_the_adapter_gives_the_reported_loss_in_peft_and_the_model_stops(
    cluster, tuned, llama, tmp_path
):
    model = with_adapter(cluster, tuned, load(llama[1]), tmp_path)
    assert validation_loss(model, llama[1]) == pytest.approx(tuned["best"]["val_loss"], abs=1e-5)
    config = model.active_peft_config
    assert (config.base_model_name_or_path, config.revision) == ("tests/llama", COMMIT)
    assert answer(cluster, tuned) == (ANSWER, "stop")
    assert not warnings_of(tuned)
    epoch = cluster.metrics(tuned["id"])[0]
    assert epoch["tokens"] > 3 * epoch["scored_tokens"] > 0 < epoch["tokens_per_second"]


def test_no_frozen_weight_is_in_a_checkpoint_or_an_artifact(cluster, tuned):
    adapter = weights_of(cluster, tuned, "model.safetensors")
    assert all(".lora_" in name for name in adapter)
    # The weights, the best ones, and Adam's two moments.
    size_bytes = sum(each.nbytes for each in adapter.values())
    assert tuned["checkpoint"]["size_bytes"] < 4 * size_bytes + 20_000


def test_the_options_of_predict(cluster, tuned):
    assert answer(cluster, tuned, max_tokens=2) == ("one", "length")
    assert answer(cluster, tuned, stop=" with") == ("one rice", "stop")
    inputs = [{"messages": QUESTION}, *VALIDATION[:2], {"messages": QUESTION}]
    drawn = [row["prediction"] for row in predict(cluster, tuned, inputs, temperature=2, seed=1)]
    assert drawn[0] == drawn[3] != ANSWER
    wanted = [ANSWER, *(row["messages"][-1]["content"] for row in VALIDATION[:2]), ANSWER]
    assert [row["prediction"] for row in predict(cluster, tuned, as_lines(inputs))] == wanted


def test_the_merged_export_answers_as_the_adapter_does(cluster, tuned, tmp_path):
    folder = merged(cluster, tuned, tmp_path)
    assert validation_loss(load(folder), folder) == pytest.approx(
        tuned["best"]["val_loss"], abs=1e-4
    )
    assert plain_answer(load(folder), folder, QUESTION) == ANSWER


@pytest.mark.parametrize(("quantize", "tolerance"), [("nf4", 1e-3), ("int8", 0.05)])
def test_quantised_training_and_its_merged_export(
    cluster, chats, llama, quantize, tolerance, tmp_path
):
    job = cluster.run({"model": llama[0] | {"quantize": quantize}, "dataset": chats} | QUICKLY)
    assert answer(cluster, job) == (ANSWER, "stop")
    folder = merged(cluster, job, tmp_path)
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    assert validation_loss(load(folder), folder) == pytest.approx(
        job["best"]["val_loss"], abs=tolerance
    )


def test_another_family_and_template_with_every_weight_trained(cluster, chats, tmp_path):
    options = {"template": BRACKETS, "eos": "</s>", "adds_bos": True, "tie_word_embeddings": True}
    model, _ = hub_model(cluster, "mistral", False, family="mistral", sliding_window=32, **options)
    job_id = cluster.run(
        {"model": model, "dataset": chats} | QUICKLY | {"epochs": 2, "schedule": "constant"}
    )["id"]
    cluster.call("POST", f"/v1/jobs/{job_id}/resume", json={"epochs": 12} | on("ddp", 2))
    job = cluster.wait(job_id)
    # If it has failed, the weights of the first two epochs answer.
    assert (job["status"], job["best"]["epoch"] > 2) == ("succeeded", True), job["error"]
    assert answer(cluster, job) == (f" {ANSWER}", "stop")
    folder = merged(cluster, job, tmp_path)
    assert validation_loss(load(folder), folder) == pytest.approx(job["best"]["val_loss"], abs=1e-5)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_lora_on_a_base_model_that_never_learnt_to_end_a_turn(cluster, chats, tied, tmp_path):
    options = {"template": None, "eos": "</s>", "tie_word_embeddings": tied}
    model, folder = hub_model(cluster, f"base-{tied}", **options)
    base = load(folder)
    for table in (base.get_input_embeddings(), base.get_output_embeddings()):
        table.weight.data[2:4] = 0
    base.save_pretrained(folder)
    spec = {"model": model | {"chat_template": CHATML}, "dataset": chats} | QUICKLY
    job = cluster.run(spec)
    assert answer(cluster, job) == (ANSWER, "stop")
    export = merged(cluster, job, tmp_path / "merged")
    assert plain_answer(load(export), export, QUESTION) == ANSWER
    adapted = with_adapter(cluster, job, base, tmp_path)
    assert validation_loss(adapted, export) == pytest.approx(job["best"]["val_loss"], abs=1e-5)
    (warning,) = cluster.run(spec | {"max_steps": 1})["warnings"]
    assert (warning["code"], "was not trained on" in warning["message"]) == ("may_not_stop", True)


def test_rows_of_2_and_20_scored_tokens_count_by_token_on_any_ranks(cluster, llama):
    chats = [[user("a"), assistant("b" * length)] for length in (1, 19)]
    dataset = {"id": upload(cluster, as_lines({"messages": c} for c in chats)), "validation": 0}
    spec = (
        {"model": llama[0], "dataset": dataset}
        | QUICKLY
        | {"optimizer": {"name": "sgd", "lr": 0.1}}
    )
    together = cluster.run(spec | {"epochs": 3})
    losses = [plain_losses(load(llama[1]), llama[1], chat) for chat in chats]
    assert [len(each) for each in losses] == [2, 20]
    assert together["losses"][0]["loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)
    for place in ({}, on("ddp", 2)):
        apart = cluster.run(spec | {"epochs": 3, "micro_batch_size": 1} | place)
        assert_same_result(cluster, apart, together)


def test_dpo_goes_on_from_the_adapter_which_is_its_reference(cluster, tuned, llama, tmp_path):
    pairs = preferences(24)
    spec = {"init_from": tuned["id"], "log_every_steps": 1, "precision": "fp32"}
    dataset = {
        "id": upload(cluster, as_lines(pairs)),
        "validation": upload(cluster, as_lines(pairs[:5])),
    }
    job = cluster.run(spec | {"dataset": dataset, "optimizer": {"lr": 0.001}} | on("ddp", 2))
    assert job["spec"]["task"] == "preference"
    first = cluster.call("GET", f"/v1/jobs/{job['id']}/steps").json()["data"][0]
    assert first["loss"] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-4)

    def advantages(trained):
        model = with_adapter(cluster, trained, load(llama[1]), tmp_path)
        sums = [
            [plain_losses(model, llama[1], pair["prompt"] + pair[side]).sum() for pair in pairs[:5]]
            for side in ("rejected", "chosen")
        ]
        return torch.tensor(sums[0]) - torch.tensor(sums[1])

    margins = 0.1 * (advantages(job) - advantages(tuned))
    wanted = -torch.nn.functional.logsigmoid(margins).mean().item()
    assert job["best"]["val_loss"] == pytest.approx(wanted, abs=1e-4)
    assert job["best"]["metrics"]["val_reward_accuracy"] == 1


@pytest.mark.parametrize(("task", "ranks"), [("generation", 1), ("preference", 3)])
def test_a_job_killed_on_two_ranks_ends_with_the_adapter_of_a_calm_one(cluster, llama, task, ranks):
    rows = orders(64) if task == "generation" else preferences(64)
    model = llama[0] | {"lora": {"rank": 4, "dropout": 0.1}}
    spec = {"model": model, "dataset": upload(cluster, as_lines(rows)), "deterministic": True}
    spec |= {
        "max_steps": 45,
        "validate_every_steps": 10,
        "checkpoint_every_seconds": 0.1,
        "seed": 1,
    }
    job_id = cluster.submit(spec | on("ddp", 2) | {"max_attempts": 1, "tags": ["spy:dawdle"]})
    wait_until(lambda: (cluster.job(job_id)["checkpoint"] or {}).get("step"), "a checkpoint")
    ranks_of(cluster.workers[0])[1].kill()
    killed = cluster.wait(job_id)
    assert (killed["error"]["code"], killed["checkpoint"]["step"] < 45) == ("crashed", True)
    cluster.call("POST", f"/v1/jobs/{job_id}/resume", json=on("ddp", ranks))
    assert cluster.wait(job_id)["status"] == "succeeded"
    calm = cluster.run(spec)["id"]
    for name in ("adapter_model.safetensors", "last.safetensors"):
        assert cluster.artifact(job_id, name) == cluster.artifact(calm, name)


def test_a_dry_run_shows_the_scored_tokens_and_refuses_a_job_with_none(cluster, chats, llama):
    spec = {"model": llama[0], "dataset": chats}
    preview = cluster.call("POST", "/v1/jobs?dry_run=true", json=spec).json()["preview"]
    scored = [span["text"] for span in preview["rows"][0] if span["scored"]]
    assert scored == [orders(1)[0]["messages"][-1]["content"] + "<|im_end|>"]
    for change, words in [
        ({"dataset": chats | {"max_length": 5}}, "token to score"),
        (on("dp", 2), "packed into a single row"),
        ({"model": llama[0] | {"lora": False, "quantize": "nf4"}}, "model.lora"),
        ({"model": "mlp"}, "for a language model"),
    ]:
        reply = cluster.http.post("/v1/jobs?dry_run=true", json=spec | change)
        assert (reply.status_code, words in reply.json()["detail"]) == (422, True), reply.text


def test_the_example_goes_from_a_file_to_an_answer(cluster, llama, tmp_path):
    (tmp_path / "chats.jsonl").write_bytes(as_lines(orders(20)))
    command = [sys.executable, EXAMPLES / "fine_tune.py", tmp_path / "chats.jsonl", "tests/llama"]
    result = execute(command, {"TRAINPORT_URL": cluster.url})
    assert "Asked: table 19 wants" in result.stdout, result.stderr


def test_lora_for_a_classifier(cluster, tmp_path):
    folder = repository(cluster, "bert-with-lora")
    write_bert(folder)
    rows = reviews(200, ["good"], ["bad"], ["the", "film"], " ")
    dataset = {"id": upload(cluster, rows), "target": "label", "text": "review"}
    model = {"name": "huggingface", "repo": "tests/bert-with-lora", "lora": True}
    job = cluster.run(
        {"model": model, "dataset": dataset} | QUICKLY | {"epochs": 20} | on("ddp", 2)
    )
    assert job["best"]["metrics"]["val_accuracy"] == 1
    assert all("lora_" in name or "classifier" in name for name in weights_of(cluster, job))
    (row,) = predict(cluster, job, ["the bad film"])
    classifier = transformers.AutoModelForSequenceClassification
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("the bad film", return_tensors="pt")
    adapted = with_adapter(cluster, job, classifier.from_pretrained(folder), tmp_path)
    for loaded in (adapted, classifier.from_pretrained(merged(cluster, job, tmp_path / "merged"))):
        shares = loaded.eval()(**inputs).logits.softmax(1)[0].tolist()
        assert shares == pytest.approx(list(row["probabilities"].values()), abs=1e-5)

    other = upload(cluster, [row | {"label": number % 3} for number, row in enumerate(rows)])
    heir = cluster.run({"init_from": job["id"], "dataset": other, "epochs": 1})
    assert "head_replaced" in [warning["code"] for warning in heir["warnings"]]
