"""From a file to a streamed answer with the `openai` package alone, on real workers."""

import csv
import json
import sys

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.fine_tuning import JobCreateParams

from tests.openai_protocol.clients import DEPRECATED, bad, connect, ended, refusal, send
from tests.packaging.test_examples import EXAMPLES, execute
from tests.support.cluster import wait_until
from tests.support.hub import repository
from tests.support.language import (
    SYSTEM,
    as_lines,
    assistant,
    orders,
    preferences,
    user,
    write_language_model,
)
from trainport_service.openai_protocol.requests import ChatRequest, FineTuningRequest

pytestmark = DEPRECATED

REPO = "tests/for-openai"
QUESTION = [SYSTEM, user("table 3 wants rice")]
ANSWER = "one rice with pleasure"


@pytest.fixture(scope="module")
def client(cluster):
    write_language_model(repository(cluster, "for-openai"))
    with connect(cluster.url) as connected:
        yield connected


def tune(client, rows, model=REPO, **parameters):
    file = send(client, rows)
    job = client.fine_tuning.jobs.create(model=model, training_file=file.id, seed=1, **parameters)
    job = ended(client, job)
    assert job.status == "succeeded", job.error
    return job


@pytest.fixture(scope="module")
def tuned(client):
    return tune(
        client,
        orders(64),
        validation_file=send(client, orders(6, seed=1)).id,
        hyperparameters={"n_epochs": 12, "learning_rate_multiplier": 50},
        suffix="orders",
        extra_body={"trainport": {"precision": "fp32"}},
    )


def test_a_job_tells_its_events_its_curve_and_its_weights(cluster, client, tuned):
    jobs, epochs = client.fine_tuning.jobs, cluster.metrics(tuned.id)
    assert tuned.fine_tuned_model == f"ft:for-openai:local:orders:{tuned.id[4:]}"
    assert tuned.trained_tokens == sum(epoch["tokens"] for epoch in epochs) > 0

    events = list(jobs.list_events(tuned.id, limit=5))
    numbers = [int(event.id.rpartition("_")[2]) for event in events]
    assert numbers == [event["id"] for event in reversed(cluster.events(tuned.id))]
    assert tuned.fine_tuned_model in events[0].message
    validated = [e.data for e in reversed(events) if e.type == "metrics" and "valid_loss" in e.data]
    assert [(each["step"], each["valid_loss"]) for each in validated] == [
        (8 * epoch["epoch"], epoch["val_loss"]) for epoch in epochs
    ]

    (checkpoint,) = jobs.checkpoints.list(tuned.id, limit=1)
    kept = json.loads(cluster.artifact(tuned.id, "model.json"))
    assert checkpoint.step_number == kept["step"]
    assert checkpoint.metrics.full_valid_loss == min(epoch["val_loss"] for epoch in epochs)

    result, content = (
        f(*tuned.result_files) for f in (client.files.retrieve, client.files.content)
    )
    assert result in client.files.list(purpose="fine-tune-results")
    assert result.bytes == len(content.content)
    last = list(csv.DictReader(content.text.splitlines()))[-1]
    assert (last["step"], float(last["valid_loss"])) == ("96", epochs[-1]["val_loss"])
    with bad("file_id"):
        client.files.delete(result.id)


def test_dpo_goes_on_from_a_tuned_model_which_can_then_be_deleted(cluster, client, tuned):
    job = tune(client, preferences(16), tuned.fine_tuned_model, method={"type": "dpo"})
    assert (job.model, job.method.dpo.hyperparameters.beta) == (tuned.fine_tuned_model, 0.1)
    assert cluster.job(job.id)["spec"]["init_from"] == tuned.id
    (checkpoint,) = client.fine_tuning.jobs.checkpoints.list(job.id)
    assert checkpoint.step_number == json.loads(cluster.artifact(job.id, "model.json"))["step"]

    assert client.models.retrieve(job.fine_tuned_model) in client.models.list().data
    assert client.models.delete(job.fine_tuned_model).deleted
    with refusal(openai.NotFoundError, "model_not_found"):
        client.models.retrieve(job.fine_tuned_model)


def test_a_running_job_pauses_with_weights_to_chat_with(cluster, client, tuned):
    jobs, endless = client.fine_tuning.jobs, {"n_epochs": 100_000}
    job = jobs.create(model=REPO, training_file=tuned.training_file, hyperparameters=endless)
    try:
        wait_until(lambda: jobs.retrieve(job.id).estimated_finish, "the first steps")
        assert jobs.pause(job.id).trainport["status"] == "paused"
        (checkpoint,) = jobs.checkpoints.list(job.id)
        assert checkpoint.step_number == json.loads(cluster.artifact(job.id, "model.json"))["step"]
        assert ask(client, checkpoint.fine_tuned_model_checkpoint, max_tokens=1).usage.total_tokens
        jobs.resume(job.id)
        assert list(jobs.checkpoints.list(job.id)) == []
    finally:
        assert jobs.cancel(job.id).status == "cancelled"


def test_a_job_that_fails_names_the_parameter(client, tuned):
    job = client.fine_tuning.jobs.create(model="tests/absent", training_file=tuned.training_file)
    job = ended(client, job)
    assert (job.status, job.error.param, job.fine_tuned_model) == ("failed", "model", None)
    last = client.fine_tuning.jobs.list_events(job.id).data[0]
    assert (last.level, job.error.message in last.message) == ("error", True)


def ask(client, model, messages=QUESTION, **parameters):
    return client.chat.completions.create(
        model=model, messages=messages, **{"temperature": 0} | parameters
    )


def test_an_answer_is_the_same_whole_streamed_and_from_predict(cluster, client, tuned):
    model = tuned.fine_tuned_model
    neutral = {"n": 1, "frequency_penalty": 0, "logprobs": False, "stop": None, "user": "ann"}
    whole = ask(client, model, **neutral)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (ANSWER, "stop")
    asked = {"inputs": [{"messages": QUESTION}]}
    predicted = cluster.call("POST", f"/v1/jobs/{tuned.id}/predict", json=asked).json()["data"]
    assert predicted[0]["prediction"] == ANSWER

    *chunks, last = ask(client, model, stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0].delta.content for chunk in chunks]
    assert "".join(filter(None, pieces)) == ANSWER
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "stop",
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.prompt_tokens > whole.usage.completion_tokens > 3

    cut = ask(client, model, max_completion_tokens=2)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 2)
    stopped = ask(client, model, stop="e with", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stopped) == "one ric"
    drawn = [ask(client, model, temperature=2, seed=-5, max_tokens=30).choices for _ in range(2)]
    assert drawn[0] == drawn[1]


def test_a_model_is_named_by_its_job_its_checkpoint_or_an_endpoint(cluster, client, tuned):
    (checkpoint,) = client.fine_tuning.jobs.checkpoints.list(tuned.id)
    cluster.call("PUT", "/v1/endpoints/waiter", json={"job": tuned.id})
    try:
        for name in (tuned.id, checkpoint.fine_tuned_model_checkpoint, "waiter"):
            reply = ask(client, name)
            assert (reply.model, reply.system_fingerprint) == (name, tuned.id)
            assert reply.choices[0].message.content == ANSWER
        assert {"waiter", tuned.fine_tuned_model} <= {model.id for model in client.models.list()}
        with pytest.raises(openai.ConflictError, match="waiter"):
            client.models.delete(tuned.fine_tuned_model)
    finally:
        cluster.call("DELETE", "/v1/endpoints/waiter")
    for name in ("waiter", REPO, f"{tuned.fine_tuned_model}:ckpt-step-1", "ft:\x00"):
        with refusal(openai.NotFoundError, "model_not_found"):
            ask(client, name, stream=True)


TOOL = {"type": "function", "function": {"name": "cook", "parameters": {"type": "object"}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("parameters", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"extra_body": {"top_k": 5}}, "top_k"),
        ({"max_tokens": 10**6}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"stop": ["x"] * 17}, "stop"),
        ({"messages": [user([IMAGE])]}, "messages"),
        ({"messages": [{"role": "user", "contnet": "Hi"}]}, "messages.0.content"),
        ({"messages": [*QUESTION, assistant("one")]}, "messages"),
        ({"tools": [TOOL]}, "tools"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0"),
        (
            {"tools": [TOOL | {"function": {"name": "a", "strict": True}}]},
            "tools.0.function.strict",
        ),
    ],
)
def test_what_a_chat_cannot_honour_is_refused_by_name(client, tuned, parameters, param):
    with bad(param):
        ask(client, tuned.fine_tuned_model, **parameters)


def test_every_parameter_of_the_package_is_taken_or_refused_as_unsupported():
    for ours, theirs in [
        (ChatRequest, CompletionCreateParamsStreaming),
        (FineTuningRequest, JobCreateParams),
    ]:
        assert {*ours.model_fields, *ours.unsupported} - {"trainport"} == set(
            theirs.__annotations__
        )


def test_a_chat_too_long_for_the_model_is_refused_before_its_stream(client, tuned):
    with refusal(openai.BadRequestError, "context_length_exceeded"):
        ask(client, tuned.id, [user("x" * 300)], stream=True)


WITH_TOOLS = (
    "{% for t in tools or [] %}{{ t.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_a_model_calls_a_tool_and_answers_with_its_result(client):
    function = {"name": "cook", "arguments": '{"dish": "rice"}'}
    called = assistant(None, tool_calls=[{"id": "1", "type": "function", "function": function}])
    result = {"role": "tool", "tool_call_id": "1", "content": "ready"}
    row = {"messages": [user("rice"), called, result, assistant("one rice")], "tools": [TOOL]}
    settings = {"n_epochs": 60, "batch_size": 2}
    extra = {"model": {"lora": False, "chat_template": WITH_TOOLS}, "optimizer": {"lr": 0.01}}
    job = tune(client, [row] * 2, hyperparameters=settings, extra_body={"trainport": extra})
    asked = {"model": job.fine_tuned_model, "tools": [TOOL], "temperature": 0}

    (choice,) = client.chat.completions.create(messages=[user("rice")], **asked).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.to_dict() == function
    *chunks, last = client.chat.completions.create(messages=[user("rice")], stream=True, **asked)
    assert not any(chunk.choices[0].delta.content for chunk in chunks)
    assert chunks[-1].choices[0].delta.tool_calls[0].function.to_dict() == function
    assert last.choices[0].finish_reason == "tool_calls"

    messages = [user("rice"), choice.message, result | {"tool_call_id": call.id}]
    (choice,) = client.chat.completions.create(messages=messages, **asked).choices
    assert (choice.message.content, choice.message.tool_calls) == ("one rice", None)


def test_the_example_goes_from_a_file_to_a_streamed_answer(cluster, client, tmp_path):
    (tmp_path / "chats.jsonl").write_bytes(as_lines(orders(10)))
    command = [sys.executable, EXAMPLES / "with_openai.py", tmp_path / "chats.jsonl", REPO]
    result = execute(command, {"TRAINPORT_URL": cluster.url})
    assert result.returncode == 0, result.stderr
    assert "Epoch 2, to step 4/4" in result.stdout
    assert "Asked: table 9 wants" in result.stdout
