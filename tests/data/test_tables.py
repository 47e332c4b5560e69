import io
import json
import math
import statistics

import numpy as np
import onnxruntime
import pytest
import torch

from tests.support.cluster import on
from tests.support.plain_loop import assert_same_result, weights_of
from tests.support.uploads import (
    documented,
    houses,
    predict,
    ratings,
    reviews,
    to_csv,
    to_xlsx,
    upload,
)
from trainport.spec import ResolvedSpec
from trainport_worker.data.split import split_rows

HOUSES = houses(2500)
STRANGERS = houses(20, seed=1)
SHORT = {"optimizer": {"name": "sgd", "lr": 0.05}, "epochs": 1, "batch_size": 101, "seed": 1}
ENGLISH = reviews(
    300,
    ["great", "lovely"],
    ["awful", "dull"],
    ["the", "a", "film", "was", "plot", "it", "so"],
    " ",
)
CHINESE = reviews(300, ["好吃", "很快"], ["难喝", "太慢"], list("的了外卖我们今天是送"), "")


@pytest.fixture(scope="module")
def prices(cluster):
    return {"id": upload(cluster, HOUSES), "target": "price", "exclude": ["grade"]}


@pytest.fixture(scope="module")
def priced(cluster, prices):
    return cluster.run({"dataset": prices, "epochs": 15, "seed": 1})


@pytest.fixture(scope="module")
def stars(cluster):
    return {"id": upload(cluster, ratings()), "target": "stars", "user": "who", "item": "what"}


@pytest.fixture(scope="module")
def opinions(cluster):
    return {"id": upload(cluster, ENGLISH), "target": "label", "text": "review"}


@pytest.mark.parametrize("kind", ["prices", "opinions", "stars"])
def test_every_strategy_gives_one_result(cluster, request, kind):
    spec = SHORT | {"dataset": request.getfixturevalue(kind)}
    alone = cluster.run(spec)
    assert_same_result(cluster, cluster.run(spec | on("dp", 2)), alone)
    assert_same_result(cluster, cluster.run(spec | on("ddp", 3)), alone)


def test_a_regression_is_scored_and_predicted_in_its_own_units(cluster, priced):
    assert priced["spec"]["dataset"]["features"] == ["area", "rooms.total", "town", "sold"]
    assert "'id'" in priced["warnings"][0]["message"]
    # Without the day of the week the error could not be below 18,000.
    assert 1500 < priced["best"]["metrics"]["val_rmse"] < 10_000
    _, rows = split_rows(torch.zeros(len(HOUSES)), ResolvedSpec(**priced["spec"]))
    answers = predict(cluster, priced, to_csv([HOUSES[row] for row in rows]), keep="price")
    mean_error = statistics.mean(abs(row["prediction"] - float(row["price"])) for row in answers)
    assert mean_error == pytest.approx(priced["best"]["metrics"]["val_mae"], rel=1e-3)


def test_scaling_and_missing_values_are_fitted_on_the_training_rows_alone(cluster, priced):
    rows, _ = split_rows(torch.zeros(len(HOUSES)), ResolvedSpec(**priced["spec"]))
    metadata = json.loads(cluster.artifact(priced["id"], "model.json"))
    assert metadata["format_version"] == 1
    fitted = {feature["name"]: feature.get("center") for feature in metadata["inputs"]["features"]}
    for name, mean in (
        ("rooms.total", fitted["rooms.total"]),
        ("price", metadata["target"]["mean"]),
    ):
        known = [HOUSES[row][name] for row in rows if HOUSES[row][name] is not None]
        assert mean == pytest.approx(statistics.mean(known), rel=1e-9)


def test_the_manual_predicts_the_same_even_for_what_training_never_saw(
    cluster, priced, tmp_path, monkeypatch
):
    odd = [{"town": "Ulm"}, {"town": None}, {"area": None}, {"area": 9000}, {"sold": None}]
    odd.append({"sold": "2021-03-06T02:00:00"})
    rows = [*STRANGERS, *(STRANGERS[0] | change for change in odd)]
    by_hand = documented(cluster, priced, tmp_path, monkeypatch)["predict_row"]
    answers = [row["prediction"] for row in predict(cluster, priced, rows)]
    assert answers == pytest.approx([by_hand(row) for row in rows], rel=1e-4)


def test_percentages_times_of_day_and_constant_columns_mean_the_same_to_the_end(cluster):
    def row(rate, hour):
        y = 1000 * rate + 50 * math.cos(2 * math.pi * hour / 24)
        same = {"five": 5, "shop": "a", "day": "2024-03-01", "never": None}
        return {"rate": rate, "at": f"{hour:02}:00", **same, "y": y}

    rows = [row(n % 50 / 100, n * 7 % 24) for n in range(300)]
    as_text = [each | {"rate": f"{each['rate']:.0%}"} for each in rows]
    text = upload(cluster, as_text, types="never:number")
    dataset = {
        "id": upload(cluster, to_xlsx(rows, rate="0%"), types="never:number"),
        "validation": text,
        "target": "y",
        "features": ["rate", "at", "five", "shop", "day", "never"],
    }
    spec = {"optimizer": {"name": "sgd", "lr": 0.05}, "epochs": 15, "batch_size": 30, "seed": 1}
    job = cluster.run(spec | {"dataset": dataset, "model": "linear"})
    assert job["best"]["metrics"]["val_rmse"] < 1
    warnings = {warning["code"]: warning["message"] for warning in job["warnings"]}
    assert "'five', 'shop', 'day'" in warnings["constant_columns"]
    assert json.loads(cluster.artifact(job["id"], "model.json"))["format_version"] == 2

    asked = row(0.2, 6) | {"rate": "20%"}
    others = [{"five": 6}, {"shop": "b"}, {"day": "2024-07-04 13:00"}, {"day": None}, {"never": 1}]
    changes = [{}, {"rate": 0.2}, {"at": "6:00 AM"}, *others]
    answers = predict(cluster, job, [asked | change for change in changes])
    first, *rest = (each["prediction"] for each in answers)
    assert first == pytest.approx(200, rel=0.02)
    assert rest == pytest.approx([first] * len(rest), rel=1e-6)

    child = cluster.run(spec | {"dataset": text, "init_from": job["id"], "epochs": 1})
    (answer,) = predict(cluster, child, to_xlsx([row(0.2, 6)], rate="0%"))
    assert answer["prediction"] == pytest.approx(200, rel=0.02)
    plain = upload(cluster, rows, types="never:number")
    refused = cluster.wait(cluster.submit({"dataset": plain, "init_from": job["id"]}))
    assert "'rate' has plain values" in refused["error"]["message"]


def test_labels_come_back_as_they_were_and_rows_without_one_are_counted(cluster):
    rows = [row | {"grade": None} if row["id"] % 50 == 1 else row for row in HOUSES[::5]]
    unlabelled = 50
    dataset = {"id": upload(cluster, rows), "target": "grade", "features": ["area", "town"]}
    job = cluster.run({"dataset": dataset, "loss": {"class_weights": {"10": 2}}, "seed": 1})
    assert job["warnings"][0]["message"].startswith(f"{unlabelled} rows have no 'grade'")
    assert job["best"]["samples"] + job["best"]["val_samples"] == len(rows) - unlabelled
    answers = predict(cluster, job, [{"area": area, "town": "Aue"} for area in (190, 40, 115)])
    assert [answer["prediction"] for answer in answers] == [10, 1, 2]
    assert list(answers[0]["probabilities"]) == ["1", "2", "10"]
    assert sum(answers[0]["probabilities"].values()) == pytest.approx(1)


@pytest.mark.parametrize("code", [-99_999, 10**9])
def test_outliers_do_not_hide_a_column_of_a_small_table(cluster, code):
    rows = [row | {"area": code} if row["id"] % 40 == 0 else row for row in houses(400)]
    dataset = {"id": upload(cluster, rows), "target": "grade", "features": ["area"]}
    job = cluster.run({"dataset": dataset, "seed": 1})
    answers = predict(cluster, job, [{"area": area} for area in (40, 115, 190)])
    assert [answer["prediction"] for answer in answers] == [1, 2, 10]


def test_an_outlier_that_only_validates_does_not_spoil_the_kept_model(cluster):
    held_out = upload(cluster, [*houses(60, seed=1), HOUSES[0] | {"area": 99_999}])
    dataset = {"id": upload(cluster, houses(400)), "target": "grade", "features": ["area"]}
    job = cluster.run({"dataset": dataset | {"validation": held_out}, "seed": 1})
    assert job["best"]["metrics"]["val_accuracy"] > 0.9


def test_prediction_reads_cells_as_the_trainings_file_wrote_them(cluster):
    lines = [f"{day}.500,5 kg;{day:02}/03/2024;{day % 3};{day}.5" for day in range(1, 29)]
    rows = upload(cluster, "\n".join(["mass;day;kind;y", *lines]).encode(), types="kind:category")
    job = cluster.run({"dataset": {"id": rows, "target": "y", "features": ["mass", "day", "kind"]}})
    plain = predict(cluster, job, [{"mass": 2500, "day": "2024-03-04", "kind": "2"}])
    assert predict(cluster, job, [{"mass": "2.500 kg", "day": "04/03/2024", "kind": 2.0}]) == plain
    assert predict(cluster, job, [{"mass": 2.500, "day": "2024-03-04", "kind": "2"}]) != plain


def test_a_warmup_that_outlasts_the_job_is_warned_of(cluster, prices):
    job = cluster.run(SHORT | {"dataset": prices, "schedule": {"warmup_steps": 500}})
    assert "has 23 steps" in job["warnings"][-1]["message"]


def test_another_upload_validates_unless_it_has_a_new_label(cluster, prices):
    dataset = {"id": prices["id"], "target": "grade", "features": ["area"]}
    few = [row for row in STRANGERS if row["grade"] != 1]
    job = cluster.run({"dataset": dataset | {"validation": upload(cluster, few)}, "epochs": 10})
    assert (job["best"]["samples"], job["best"]["val_samples"]) == (len(HOUSES), len(few))
    assert job["best"]["metrics"]["val_accuracy"] > 0.8
    strange = upload(cluster, [*few, few[0] | {"grade": 7}])
    reply = cluster.http.post("/v1/jobs", json={"dataset": dataset | {"validation": strange}})
    assert (reply.status_code, reply.json()["errors"][0]["field"]) == (422, "dataset.validation")
    assert "never has: 7" in reply.json()["detail"]


@pytest.mark.parametrize(
    ("rows", "texts", "loss"),
    [
        (ENGLISH, ["What a LOVELY day!", "so dull"], "cross_entropy"),
        (CHINESE, ["这家店真好吃呀", "配送实在太慢啦"], "binary_cross_entropy"),
    ],
    ids=["English", "Chinese"],
)
def test_text_is_learnt_with_or_without_spaces(cluster, rows, texts, loss, tmp_path, monkeypatch):
    dataset = {"id": upload(cluster, rows), "target": "label", "text": "review"}
    job = cluster.run({"dataset": dataset, "loss": loss, "epochs": 30, "seed": 1})
    assert job["best"]["metrics"]["val_accuracy"] >= 0.9
    answers = [answer["prediction"] for answer in predict(cluster, job, [*texts, ""])]
    assert answers[:2] == [1, -1]
    by_hand = documented(cluster, job, tmp_path, monkeypatch)["predict_text"]
    assert answers == [by_hand(text) for text in [*texts, ""]]


def test_ratings_learn_tastes_and_give_strangers_a_sane_answer(
    cluster, stars, tmp_path, monkeypatch
):
    job = cluster.run({"dataset": stars, "batch_size": 32, "seed": 1})
    # Biases alone could not get below 1.
    assert job["best"]["metrics"]["val_rmse"] < 0.5
    pairs = [(100, "item-2"), (101, "item-2"), (999, "item-2"), (999, "item-0"), (999, "new")]
    answers = predict(cluster, job, [{"who": user, "what": item} for user, item in pairs])
    values = [answer["prediction"] for answer in answers]
    assert values == pytest.approx([5, 3, 4, 2, 3], abs=0.6)
    by_hand = documented(cluster, job, tmp_path, monkeypatch)["predict_rating"]
    assert values == pytest.approx([by_hand(*pair) for pair in pairs], abs=1e-5)


def npz(**arrays):
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def test_arrays_are_fed_as_they_are(cluster):
    x = np.random.default_rng(0).integers(0, 9, (200, 1, 8, 8), dtype=np.uint16)
    y = np.where(np.arange(200) % 2, "bright", "dark")
    x[1::2, 0, :4] += 9
    job = cluster.run(
        {
            "dataset": upload(cluster, npz(x=x, y=y)),
            "model": "small_cnn",
            "batch_size": 16,
            "seed": 1,
        }
    )
    assert [row["prediction"] for row in predict(cluster, job, x[:2].tolist())] == [
        "dark",
        "bright",
    ]
    reply = cluster.http.post(f"/v1/jobs/{job['id']}/predict", json={"inputs": [[1, 2]]})
    assert reply.status_code == 422
    assert "[1, 8, 8]" in reply.json()["detail"]


def test_init_from_keeps_the_weights_and_their_preprocessing(cluster, priced):
    still = {"init_from": priced["id"], "optimizer": {"name": "sgd", "lr": 0}, "epochs": 1}
    other = upload(cluster, [row for row in houses(200, seed=2) if row["town"] != "Aue"])
    child = cluster.run(still | {"dataset": other})
    assert predict(cluster, child, STRANGERS) == predict(cluster, priced, STRANGERS)

    child = cluster.run(still | {"dataset": {"id": other, "target": "grade"}})
    assert "head_replaced" in [warning["code"] for warning in child["warnings"]]
    before, after = weights_of(cluster, priced, "model.safetensors"), weights_of(cluster, child)
    assert torch.equal(after["1.weight"], before["1.weight"])
    assert after["5.weight"].shape == (3, 128)

    reply = cluster.http.post("/v1/jobs", json=still | {"dataset": other, "model": "linear"})
    assert reply.json()["errors"][0]["field"] == "model.name"


def test_onnx_gives_the_services_predictions(cluster, opinions):
    job = cluster.run({"dataset": opinions, "seed": 1})
    inputs = json.loads(cluster.artifact(job["id"], "model.json"))["inputs"]
    session = onnxruntime.InferenceSession(cluster.artifact(job["id"], "model.onnx"))
    ids = np.array([[inputs["vocabulary"].index("great") + 1]])
    (logits,) = session.run(None, {"ids": ids, "weights": np.ones((1, 1), np.float32)})
    (answer,) = predict(cluster, job, ["great"])
    expected = list(answer["probabilities"].values())
    assert torch.tensor(logits[0]).softmax(0).tolist() == pytest.approx(expected, abs=1e-5)
