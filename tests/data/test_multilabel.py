"""Several labels a row, from a table's cells to a prediction."""

import csv
import io
import json

import onnxruntime
import pytest

from tests.support.hub import WORDS, repository, write_bert
from tests.support.tagged import LABELS, as_jsonl, joined, tagged
from tests.support.uploads import predict, upload
from trainport.labels import example_of_several, labels_in


@pytest.mark.parametrize(
    "cell",
    [
        "red|big",
        " red | big|red|",
        '["red", "big"]',
        "['red', 'big']",
        "['red'\n 'big']",
        "[red, big]",
    ],
)
def test_labels_are_read_as_people_and_programs_write_them(cell):
    assert labels_in(cell, "|") == ["red", "big"]


def test_a_lists_items_are_not_cut_and_an_empty_cell_has_none():
    assert labels_in('["a|b", 7]', "|") == ["a|b", "7"]
    assert labels_in("[1 2]", None) == ["1", "2"]
    assert labels_in(None, "|") == labels_in("[]", "|") == []


@pytest.mark.parametrize(
    ("cells", "example"),
    [
        (["blue|big", "red|big"], "blue|big"),
        (["a", "a, b", "b", "b, c"], "a, b"),
        (["['a', 'b']", "['a']"], "['a', 'b']"),
        (["Bend, OR", "Salem, OR", "Troy, NY"], None),
        (["(0, 10]", "[10, 20)", "no", "yes"], None),
    ],
)
def test_only_cells_whose_parts_recur_look_like_several_labels(cells, example):
    assert example_of_several(cells) == example


def dry_run(cluster, dataset, **job):
    return cluster.http.post("/v1/jobs?dry_run=true", json={"dataset": dataset} | job).json()


def test_joined_labels_stay_classes_but_not_in_silence(cluster):
    dataset = {"id": upload(cluster, joined(tagged(100))), "target": "tags"}
    found = dry_run(cluster, dataset)
    assert found["spec"]["task"] == "classification"
    warnings = {warning["code"]: warning["message"] for warning in found["warnings"]}
    assert "'big|red' is several labels" in warnings["may_be_multilabel"]
    refused = dry_run(cluster, dataset | {"label_separator": "|"}, task="classification")
    assert refused["errors"][0]["field"] == "dataset.label_separator"
    refused = dry_run(cluster, dataset | {"target": "x_red"}, task="multilabel")
    assert "read as a number" in refused["detail"]


def test_a_column_of_lists_is_no_input(cluster):
    dataset = {"id": upload(cluster, as_jsonl(tagged(30))), "target": "x_red"}
    for inputs in ({"text": "tags"}, {"features": ["tags"]}):
        assert "'tags' holds lists" in dry_run(cluster, dataset | inputs)["detail"]


def test_labels_that_are_spelt_nearly_alike_are_pointed_out(cluster):
    rows = joined([*tagged(30), tagged(1)[0] | {"tags": ["big", "Red"]}])
    found = dry_run(cluster, {"id": upload(cluster, rows), "target": "tags"}, task="multilabel")
    assert "('Red', 'red')" in found["warnings"][0]["message"]


def test_a_list_and_a_separator_train_one_model_which_exports_and_serves(cluster):
    rows, training = tagged(300), {"model": "linear", "seed": 1, "optimizer": {"lr": 0.3}}
    listed = cluster.run(
        training | {"dataset": {"id": upload(cluster, as_jsonl(rows)), "target": "tags"}}
    )
    dataset = {"id": upload(cluster, joined(rows, "; ")), "target": "tags"}
    job = cluster.run(training | {"dataset": dataset, "task": "multilabel"})
    assert (listed["spec"]["task"], job["spec"]["dataset"]["label_separator"]) == (
        "multilabel",
        ";",
    )
    assert job["losses"] == listed["losses"]
    assert job["best"]["samples"] + job["best"]["val_samples"] == 300
    assert job["best"]["metrics"]["val_micro_f1"] > 0.9
    assert job["warnings"] == listed["warnings"] == []

    inputs = [{"x_big": 1, "x_red": 3, "x_round": -2}, {"x_big": -1, "x_red": -1, "x_round": -1}]
    found = predict(cluster, job, inputs)
    assert [row["prediction"] for row in found] == [["red", "big"], []]
    assert list(found[0]["probabilities"]) == LABELS
    url = f"/v1/jobs/{job['id']}/predict?format=csv"
    first, _ = csv.DictReader(io.StringIO(cluster.call("POST", url, json={"inputs": inputs}).text))
    assert json.loads(first["prediction"]) == ["red", "big"]

    cluster.call("PUT", "/v1/endpoints/tags", json={"job": job["id"]})
    served = cluster.call("POST", "/v1/endpoints/tags/predict", json={"inputs": inputs}).json()
    cluster.call("DELETE", "/v1/endpoints/tags")
    assert served["data"] == found
    session = onnxruntime.InferenceSession(cluster.artifact(job["id"], "model.onnx"))
    assert session.get_outputs()[0].shape[1] == len(LABELS)


@pytest.mark.parametrize("model", ["ngram_bag", {"name": "huggingface", "repo": "tests/labels"}])
def test_texts_get_several_labels(cluster, model):
    write_bert(repository(cluster, "labels"))
    filler, *words = WORDS[-4:]
    word_for = dict(zip(LABELS, words, strict=True))
    # Few enough sets for so small a transformer, and no label tells its set.
    sets = [["big", "red"], ["big", "round"], ["red", "round"]] * 40
    rows = [{"note": " ".join([filler, *map(word_for.get, tags)]), "tags": tags} for tags in sets]
    dataset = {"id": upload(cluster, as_jsonl(rows)), "target": "tags", "text": "note"}
    optimizer = {} if model == "ngram_bag" else {"lr": 0.003}
    training = {"epochs": 40, "batch_size": 8, "optimizer": optimizer, "seed": 1}
    job = cluster.run({"dataset": dataset, "model": model} | training)
    (row,) = predict(cluster, job, [f"{filler} {words[0]} {words[2]}"])
    assert sorted(row["prediction"]) == ["big", "round"]


def test_an_own_model_and_loss_get_a_row_of_zeros_and_ones(cluster):
    model = "from torch import nn\ndef net(num_classes):\n    return nn.LazyLinear(num_classes)"
    loss = "def loss(outputs, targets):\n    return (outputs.sigmoid() - targets).square().mean(1)"
    job = cluster.run(
        {
            "dataset": {"id": upload(cluster, as_jsonl(tagged(200))), "target": "tags"},
            "model": {"code": model, "class": "net"},
            "loss": {"code": loss, "class": "loss"},
            "optimizer": {"lr": 0.1},
            "seed": 1,
        }
    )
    assert job["best"]["metrics"]["val_micro_f1"] > 0.8
