"""Adapters of one base model, side by side in one process."""

import transformers

from tests.cli.commands import call
from tests.support.cluster import warm_processes_of
from tests.support.hub import repository
from tests.support.language import as_lines, assistant, plain_answer, user, write_language_model
from tests.support.uploads import predict, upload
from trainport.client import Client

CHAT = [user("table 3 wants rice")]


def tuned_to_say(cluster, text, repo, **model):
    rows = [{"messages": [*CHAT, assistant(text)]}] * 4
    spec = {
        "model": {"name": "huggingface", "repo": f"tests/{repo}", "lora": True} | model,
        "dataset": {"id": upload(cluster, as_lines(rows)), "validation": 0},
        "optimizer": {"lr": 0.01},
        "epochs": 60,
        "seed": 1,
    }
    return cluster.run(spec)


def say(cluster, job, **options):
    return predict(cluster, job, [{"messages": CHAT}], max_tokens=8, **options)[0]["prediction"]


def test_they_share_a_process_and_each_keeps_its_answer(cluster):
    write_language_model(folder := repository(cluster, "shared"))
    texts = ["one rice", "one tea"]
    jobs = [tuned_to_say(cluster, text, "shared") for text in texts]
    assert say(cluster, jobs[0]) == texts[0]
    before = set(warm_processes_of(cluster.workers[0]))
    base = say(cluster, jobs[1], base=True)
    assert [say(cluster, job) for job in (*jobs, *jobs)] == texts * 2
    assert set(warm_processes_of(cluster.workers[0])) <= before
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert base == plain_answer(plain, folder, CHAT, 8)

    def trainport(*arguments):
        return call(*arguments, env={"TRAINPORT_URL": cluster.url}).stdout

    for job in jobs:
        trainport("endpoints", "deploy", "orders", job["id"], "--idle-seconds", "never")
    assert trainport("predict", "orders", "-p", CHAT[0]["content"]) == "one tea\n"
    trainport("endpoints", "rollback", "orders")
    assert f"1 *      {jobs[0]['id']}" in trainport("endpoints", "show", "orders")
    with Client(cluster.url) as client:
        assert client.endpoint("orders").idle_seconds is None
        assert client.predict("orders", [CHAT[0]["content"]])[0].prediction == "one rice"
    trainport("endpoints", "delete", "orders")
    assert "orders" not in trainport("endpoints")


def test_a_model_whose_every_weight_was_trained_has_a_base_too(cluster):
    write_language_model(folder := repository(cluster, "whole"))
    job = tuned_to_say(cluster, "one tea", "whole", lora=False)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert say(cluster, job, base=True) == plain_answer(plain, folder, CHAT, 8)
    assert say(cluster, job) == "one tea"
