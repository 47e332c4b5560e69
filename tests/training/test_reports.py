"""A job's report, and the same on another upload."""

import base64
import io
import json

import pytest
import torch
from PIL import Image

from benchmarks.report import TARGETS, TOLERANCE, gaps, job_for, make_rows, send
from tests.support.cluster import TINY_JOB, on
from tests.support.hub import repository
from tests.support.language import as_lines, orders, preferences, write_language_model
from tests.support.uploads import COLOURS, coloured_images, predict, upload, zipped
from trainport import Client
from trainport.cli.reports import show
from trainport_worker.tasks.findings import confusion

TRAIN, TEST = make_rows(200, seed=0), make_rows(71, seed=1)


@pytest.fixture(scope="module")
def ids(cluster):
    return send(cluster, TRAIN), send(cluster, TEST)


@pytest.fixture(scope="module")
def binary(cluster, ids):
    return cluster.run(job_for("two_classes", *ids) | {"loss": "binary_cross_entropy"})


def report_of(cluster, job):
    return cluster.call("GET", f"/v1/jobs/{job['id']}/report").json()


def evaluate(cluster, job, dataset_id):
    return cluster.http.post(f"/v1/jobs/{job['id']}/evaluate", json={"dataset": dataset_id})


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("target", TARGETS)
def test_the_figures_are_scikit_learns(cluster, ids, target, ranks):
    job = cluster.run(job_for(target, *ids) | on("auto", ranks) | {"batch_size": 12})
    predictions, report = predict(cluster, job, TEST), report_of(cluster, job)
    assert (report["epoch"], report["metrics"]) == (job["best"]["epoch"], job["best"]["metrics"])
    for found in [report] if ranks > 1 else [report, evaluate(cluster, job, ids[1]).json()]:
        differences = gaps(found, target, TRAIN, TEST, predictions)
        assert {name: gap for name, gap in differences.items() if gap > TOLERANCE} == {}
        worst = found["worst"][0]
        row = TEST[worst["row"] - 1]
        assert (worst["values"]["a"], worst["actual"]) == (row["a"], row[target])


def test_it_outlives_a_resume_on_other_devices_that_finds_nothing_better(cluster, ids):
    # So wide a model learns the noise by heart.
    spec = job_for("five_classes", *ids) | {"deterministic": True, "epochs": 12, "batch_size": 50}
    spec |= {"model": {"name": "mlp", "hidden": [128, 128]}, "optimizer": {"lr": 0.02}}
    job = cluster.run(spec | on("fsdp", 3))
    before = report_of(cluster, job)
    cluster.call("POST", f"/v1/jobs/{job['id']}/resume", json={"epochs": 14} | on("single", 1))
    job = cluster.wait(job["id"])
    assert job["best"]["epoch"] == before["epoch"] < 12
    assert report_of(cluster, job) == before


def test_labels_never_seen_are_mistakes_and_rows_without_one_are_left_out(cluster, binary):
    rows = [row | {"two_classes": "maybe"} for row in TEST[:5]] + TEST[5:]
    rows[-1] = rows[-1] | {"two_classes": None}
    found = evaluate(cluster, binary, send(cluster, rows)).json()
    assert [each["code"] for each in found["warnings"]] == ["unseen_labels", "rows_without_target"]
    unseen = {"label": "maybe", "precision": None, "recall": 0, "f1": 0, "support": 5}
    assert found["classes"][-1] == unseen
    predictions = predict(cluster, binary, TEST)
    hits = sum(a["two_classes"] == b["prediction"] for a, b in zip(rows, predictions, strict=True))
    assert (found["rows"], found["metrics"]["val_accuracy"]) == (70, hits / 70)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda row: {name: row[name] for name in "abc"}, "lacks the model's columns 'd', 'two_"),
        (lambda row: row | {"a": "high"}, "has the type category, and training's had number"),
        (lambda row: row | {"two_classes": row["two_classes"].upper()}, "Spell them as in"),
    ],
)
def test_an_upload_that_does_not_fit_is_refused(cluster, binary, change, words):
    reply = evaluate(cluster, binary, send(cluster, list(map(change, TEST))))
    (error,) = reply.json()["errors"]
    assert (reply.status_code, error["field"]) == (422, "dataset")
    assert words in error["message"]


def test_a_target_in_another_unit_is_refused(cluster):
    kilos, pounds = (
        upload(cluster, [{"x": n % 7, "weight": f"{n}.5 {unit}"} for n in range(30)])
        for unit in ("kg", "lb")
    )
    job = cluster.run({"dataset": {"id": kilos, "target": "weight"}, "epochs": 1})
    assert "in 'lb', and training had numbers in 'kg'" in evaluate(cluster, job, pounds).text


def test_a_job_without_validation_says_so_and_can_be_evaluated(cluster, ids):
    spec = job_for("number", *ids)
    spec["dataset"]["validation"] = 0
    job = cluster.run(spec)
    problem = cluster.http.get(f"/v1/jobs/{job['id']}/report").json()
    assert (problem["code"], "no validation rows" in problem["detail"]) == ("no_report", True)
    found = evaluate(cluster, job, ids[0]).json()
    mean = sum(row["number"] for row in TRAIN) / len(TRAIN)
    assert found["baseline"]["prediction"] == pytest.approx(mean)
    assert [warning["code"] for warning in found["warnings"]] == ["validation_overlap"]
    assert "no dataset" in evaluate(cluster, job, "ds_" + "0" * 20).json()["detail"]
    assert "kind arrays" in evaluate(cluster, cluster.run(TINY_JOB), ids[0]).json()["detail"]


def test_the_worst_images_come_with_their_files_and_pictures(cluster):
    files = coloured_images(8, "train/") | coloured_images(2, "val/")
    files["val/blue/mislabelled.png"] = files["train/red/2.png"]
    spec = {"dataset": upload(cluster, zipped(files)), "model": "linear", "epochs": 3, "seed": 1}
    worst = report_of(cluster, cluster.run(spec))["worst"][0]
    assert (worst["file"], worst["actual"]) == ("val/blue/mislabelled.png", "blue")
    content = base64.b64decode(worst["picture"].removeprefix("data:image/jpeg;base64,"))
    assert Image.open(io.BytesIO(content)).getpixel((5, 5)) == pytest.approx(COLOURS["red"], abs=30)


@pytest.mark.parametrize("make", [orders, preferences])
def test_a_language_model_is_evaluated_as_it_was_validated(cluster, make):
    write_language_model(repository(cluster, "reported"))
    train, test = (upload(cluster, as_lines(rows)) for rows in (make(40)[:32], make(40)[32:]))
    model = {"name": "huggingface", "repo": "tests/reported", "lora": {"rank": 2}}
    dataset = {"id": train, "validation": test}
    job = cluster.run({"dataset": dataset, "model": model, "optimizer": {"lr": 0.01}, "seed": 1})
    report, found = report_of(cluster, job), evaluate(cluster, job, test).json()
    assert found["metrics"] == pytest.approx(report["metrics"], rel=1e-3)
    assert found["worst"][0]["error"] == pytest.approx(report["worst"][0]["error"], rel=1e-3)
    assert report["worst"][0]["values"]
    if make is orders:
        assert found["baseline"]["metrics"]["val_perplexity"] > found["metrics"]["val_perplexity"]


def test_the_confusion_of_many_classes_keeps_the_most_mistaken_and_every_row():
    actual = torch.arange(10_000).repeat(2)
    predicted = actual.masked_fill(actual == 9000, 7000)
    found = confusion(range(10_000), predicted, actual)
    assert (len(found.labels), found.labels[-2:], found.has_others) == (50, [7000, 9000], True)
    assert found.matrix[49][48] == 2
    assert sum(map(sum, found.matrix)) == 20_000
    assert len(json.dumps(found.model_dump())) < 10_000


def test_the_client_reads_it_and_the_command_shows_it(cluster, ids, binary, capsys):
    with Client(cluster.url) as client:
        report, evaluated = client.report(binary["id"]), client.evaluate(binary["id"], ids[1])
    assert evaluated.confusion == report.confusion
    show(report)
    shown = capsys.readouterr().out
    assert "always the most frequent class in training: no" in shown
    assert f"row {report.worst[0].row} " in shown
