"""Warm models in real processes: what they share, and that no request affects another."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import TINY_JOB, wait_until, warm_processes_of
from tests.support.hub import repository, write_bert
from tests.support.uploads import (
    coloured_images,
    houses,
    predict,
    reviews,
    to_csv,
    upload,
    zipped,
)
from trainport_worker.agent.warm import MAX_PROCESSES

NETWORK = """
import os, torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(10, 1)

    def forward(self, x):
        if x.max() == 666:
            os._exit(9)
        return super().forward(x) * 0 + len(x) + os.getpid() * (x.max() == 777)
"""


def together(call, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(call, arguments))


def post(cluster, job, *inputs):
    return cluster.http.post(f"/v1/jobs/{job['id']}/predict", json={"inputs": inputs})


def assert_alike(rows, wanted):
    for row, other in zip(rows, wanted, strict=True):
        assert row["probabilities"] == pytest.approx(other["probabilities"], abs=1e-5)


def test_a_few_rows_are_read_as_a_file_is(cluster):
    rows = houses(60)
    job = cluster.run({"dataset": {"id": upload(cluster, rows), "target": "grade"}, "epochs": 1})
    sent = json.loads(json.dumps(rows[:20], default=str))
    assert_alike(predict(cluster, job, sent), predict(cluster, job, to_csv(rows[:20])))


def test_an_image_is_read_as_in_an_archive_and_a_broken_one_is_named(cluster):
    images = coloured_images(4)
    job = cluster.run({"dataset": upload(cluster, zipped(images)), "epochs": 1})
    by_file = predict(cluster, job, zipped(images))
    texts = [base64.b64encode(images[row["file"]]).decode() for row in by_file]
    assert_alike(predict(cluster, job, texts), by_file)
    reply = post(cluster, job, texts[0], texts[0][:60])
    assert (reply.status_code, "'inputs.1' cannot be read" in reply.text) == (422, True)


@pytest.mark.parametrize("model", ["ngram_bag", {"name": "huggingface", "repo": "tests/warm"}])
def test_texts_that_come_together_get_the_answers_that_they_get_alone(cluster, model):
    write_bert(repository(cluster, "warm"))
    rows = reviews(40, ["good"], ["bad"], ["the", "film"], " ")
    dataset = {"id": upload(cluster, rows), "target": "label", "text": "review"}
    job = cluster.run({"model": model, "dataset": dataset, "epochs": 1})
    texts = [" ".join(row["review"].split()[:n]) for n, row in enumerate(rows[:14])] * 3
    alone = [predict(cluster, job, [text])[0] for text in texts]
    assert_alike(together(lambda text: predict(cluster, job, [text])[0], texts), alone)


def test_a_users_model_stays_warm_sees_one_request_at_a_time_and_outlasts_its_crash(cluster):
    job = cluster.run(TINY_JOB | {"model": {"name": "custom", "code": NETWORK}, "epochs": 1})

    def answer(value):
        reply = post(cluster, job, [value] * 10)
        return reply.json()["data"][0]["prediction"] if reply.is_success else reply.status_code

    process = answer(777)
    assert answer(777) == process
    assert together(answer, [0] * 8 + [666] + [0] * 8) == [1] * 8 + [502] + [1] * 8
    assert answer(777) != process


def test_only_so_many_models_stay_warm_and_an_endpoints_is_the_last_to_go(cluster):
    ids = [cluster.submit(TINY_JOB | {"epochs": 1}) for _ in range(MAX_PROCESSES + 2)]
    first, *others = map(cluster.wait, ids)
    cluster.call("PUT", "/v1/endpoints/kept", json={"job": first["id"]})
    for job in others:
        predict(cluster, job, [[0] * 10])
    wait_until(lambda: len(warm_processes_of(cluster.workers[0])) == MAX_PROCESSES, "room")
    assert cluster.call("GET", "/v1/endpoints/kept").json()["status"] == "ready"
    cluster.call("DELETE", "/v1/endpoints/kept")
