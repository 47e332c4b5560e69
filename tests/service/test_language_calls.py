"""What goes to a worker for a language model's answers, export and preview, and what comes back."""

import io
import json

import pyarrow.parquet as pq
import pytest

from tests.service.samples import ARRAY_METADATA
from tests.support.cluster import TINY_JOB, wait_until
from trainport.client import Client
from trainport.extras import install_command

MODEL = {"name": "huggingface", "repo": "some/model", "lora": True}
INPUTS = {
    "kind": "chat",
    "tokenizer": {},
    "special_tokens": {},
    "template": None,
    "stop_ids": [0],
    "context_length": 64,
    "column": "instruction",
}
METADATA = {"model": MODEL, "task": "generation", "outputs": 9, "classes": None, "inputs": INPUTS}
ASK = {"role": "user", "content": "Hi"}
CHAT = {"messages": [ASK, {"role": "assistant", "content": "Hello"}]}
ANSWER = {"prediction": "Hello", "finish_reason": "stop"}


@pytest.fixture
def worker(service):
    return service.fake(extras=["huggingface", "llm", "onnx"])


@pytest.fixture
def job_id(service, worker):
    return service.trained(worker, METADATA)


@pytest.fixture
def client(service):
    with Client(str(service.http.base_url)) as client:
        yield client


@pytest.fixture
def spec(service):
    chats = f"{json.dumps(CHAT)}\n" * 20
    dataset = service.http.post("/v1/datasets?wait=60", files={"file": chats.encode()}).json()
    assert (dataset["layout"], dataset["columns"][0]["format"]) == ("chat", "messages")
    return {"model": MODEL, "dataset": dataset["id"]}


@pytest.fixture
def link(worker):
    return worker.link()


def rows_of(link, call):
    return pq.read_table(io.BytesIO(link.content(call, "data.parquet"))).to_pydict()


def test_prompts_of_each_kind_and_their_options_reach_the_worker(client, link, job_id, meanwhile):
    tools = [{"type": "function", "function": {"name": "now"}}]
    prompts = [
        " 007",
        {"messages": [ASK], "tools": tools, "id": 7},
        {"instruction": "Add", "input": "1"},
    ]
    reply = meanwhile(client.predict, job_id, prompts, keep=["id"], stop="a,b", seed=0)
    call = link.take()
    assert (call.generation.stop, call.generation.seed) == (["a,b"], 0)
    rows = rows_of(link, call)
    assert (rows["instruction"], rows["input"]) == ([" 007", None, "Add"], [None, None, "1"])
    assert (json.loads(rows["messages"][1]), json.loads(rows["tools"][1])) == ([ASK], tools)
    assert [column.name for column in call.manifest.columns if column.format] == ["messages"]
    link.answer(call, [ANSWER] * 3)
    second = reply.result()[1]
    assert (second.id, second.prediction, second.finish_reason) == (7, "Hello", "stop")


def test_a_file_of_chats_gives_csv(client, link, job_id, meanwhile, tmp_path):
    (tmp_path / "in").write_text(json.dumps(CHAT))
    options = {"max_tokens": 5, "stop": ["\n", "."]}
    reply = meanwhile(client.predict_to_csv, job_id, tmp_path / "in", tmp_path / "out", **options)
    call = link.take()
    assert call.generation.model_dump(exclude_defaults=True) == options
    assert list(map(json.loads, rows_of(link, call)["messages"])) == [CHAT["messages"]]
    link.answer(call, [ANSWER])
    assert reply.result().read_text().split() == ["prediction,finish_reason", "Hello,stop"]


def test_bad_prompts_and_options_are_refused_by_name(service, worker, job_id, refused):
    other = service.trained(worker, ARRAY_METADATA)
    for job, body, field in [
        (job_id, {"inputs": ["Hi", {"question": "Hi"}]}, "inputs.1"),
        (job_id, {"inputs": [{"messages": [ASK | {"role": "me"}]}]}, "inputs.0"),
        (job_id, {"inputs": ["Hi"] * 1001}, "inputs"),
        (job_id, {"inputs": ["Hi"], "top_p": 0}, "top_p"),
        (job_id, {"inputs": ["Hi"], "keep": ["finish_reason"]}, "keep"),
        (other, {"inputs": [[1, 2]], "temperature": 0}, "temperature"),
    ]:
        reply = service.http.post(f"/v1/jobs/{job}/predict", json=body)
        assert refused(reply, 422, "invalid_request")["errors"][0]["field"] == field


def test_only_a_hub_model_is_merged_and_a_language_model_has_no_onnx(
    service, client, worker, job_id, meanwhile, refused, tmp_path
):
    saved = meanwhile(client.download, job_id, "huggingface.tar", to=tmp_path)
    call = worker.take_call()
    assert call.kind == "merge"
    worker.answer(call, b"merged")
    assert saved.result().read_bytes() == b"merged"
    reply = service.http.get(f"/v1/jobs/{job_id}/artifacts/model.onnx")
    assert "Ask for huggingface.tar" in refused(reply, 404, "not_found")["detail"]
    other = service.trained(worker, ARRAY_METADATA)
    reply = service.http.get(f"/v1/jobs/{other}/artifacts/huggingface.tar")
    assert "this one is `mlp`" in refused(reply, 404, "not_found")["detail"]


def test_a_dry_run_has_a_preview_from_a_worker_that_allows_no_code(
    service, spec, meanwhile, refused
):
    def dry_run():
        return service.http.post("/v1/jobs?dry_run=true", json=spec)

    assert [warning["code"] for warning in dry_run().json()["warnings"]] == ["data_not_checked"]
    worker = service.fake(extras=["huggingface", "llm"])
    counts = {"tokens": 2, "scored_tokens": 1, "longest": 2, "max_length": 64, "too_long": 0}
    preview = {"rows": [[{"text": "Hello", "scored": True}]], **counts}
    reply = meanwhile(dry_run)
    worker.answer(
        worker.take_call(), json.dumps({"spec": {}, "warnings": [], "preview": preview}).encode()
    )
    assert reply.result().json()["preview"] == preview
    reply = meanwhile(dry_run)
    worker.fail(worker.take_call(), "invalid_data", "Nothing is scored.")
    assert refused(reply.result(), 422, "invalid_data")["errors"][0]["field"] == "dataset"


def test_a_waiting_job_with_nothing_to_score_fails_before_its_turn(service, spec):
    worker = service.fake(devices=1, extras=["huggingface", "llm"])
    service.submit(TINY_JOB)
    worker.take()
    job_id = service.submit(spec)
    worker.fail(worker.take_call(), "invalid_data", "Nothing is scored.")
    wait_until(lambda: service.get(f"/v1/jobs/{job_id}")["status"] == "failed", "its failure")


def test_a_missing_extra_is_named_with_its_command_before_the_job_is_queued(service, spec, refused):
    service.order("cancel", service.submit(spec))  # With no worker at all, it may wait for one.
    service.fake("plain", extras=["huggingface"])
    for params in ({}, {"dry_run": True}):
        reply = service.http.post("/v1/jobs", json=spec, params=params)
        detail = refused(reply, 422, "invalid_request")["detail"]
        assert f"`{install_command('llm')}`" in detail
    assert len(service.get("/v1/jobs")["data"]) == 1
    service.submit(spec | {"parallel": {"workers": ["yet-to-come"]}})
    service.fake("away", extras=["huggingface", "llm"]).sync(leaving=True)
    assert "away (offline)" in service.job(service.submit(spec))["status_reason"]
