"""A job that starts from another's weights scores fairly, and learns what is new or says so."""

import json

import pytest
import torch

from tests.support.plain_loop import weights_of
from tests.support.uploads import houses, predict, ratings, reviews, upload

HOUSES = houses(300)
STILL = {"optimizer": {"name": "sgd", "lr": 0}, "epochs": 1}


def warnings_of(job):
    return {warning["code"]: warning["message"] for warning in job["warnings"]}


@pytest.fixture(scope="module")
def parent(cluster):
    rows = upload(cluster, [row | {"millions": row["price"] / 1e6} for row in HOUSES])
    dataset = {"id": rows, "target": "price", "features": ["area", "town"], "validation": 0.3}
    return cluster.run({"dataset": dataset, "epochs": 10, "batch_size": 32, "seed": 1})


def test_the_same_rows_validate(cluster, parent):
    child = cluster.run(
        STILL | {"init_from": parent["id"], "dataset": parent["spec"]["dataset"]["id"]}
    )
    assert child["best"]["val_samples"] == 90
    assert child["best"]["val_loss"] == pytest.approx(parent["best"]["val_loss"])
    assert warnings_of(child).keys() == {"may_need_time_split"}


def test_another_split_is_warned_of(cluster, parent):
    same = {"id": parent["spec"]["dataset"]["id"]}
    other = {"id": upload(cluster, HOUSES[:100])}
    for change, cause in [
        ({"dataset": same, "seed": 2}, "another seed"),
        ({"dataset": same | {"validation": 0.5}}, "another dataset.validation"),
        ({"dataset": other}, "shares rows"),
        ({"dataset": other | {"validation": same["id"]}}, "the one that init_from trained on"),
    ]:
        spec = {"init_from": parent["id"]} | change
        checked = cluster.call("POST", "/v1/jobs?dry_run=true", json=spec).json()
        assert cause in warnings_of(checked)["validation_overlap"]


@pytest.mark.parametrize("target", ["millions", "price"], ids=["another column", "another unit"])
def test_another_target_gets_its_own_scale(cluster, parent, target):
    rows = upload(cluster, [row | {target: row["price"] / 1e6} for row in HOUSES])
    dataset = {"id": rows, "target": target}
    child = cluster.run({"init_from": parent["id"], "dataset": dataset, "batch_size": 32})
    assert "head_replaced" in warnings_of(child)
    assert child["best"]["metrics"]["val_rmse"] < 0.05


def test_new_categories_are_warned_of(cluster, parent):
    rows = [row | {"town": "Ulm"} if row["id"] % 2 else row for row in HOUSES]
    dataset = {"id": upload(cluster, rows), "validation": 0}
    child = cluster.run(STILL | {"init_from": parent["id"], "dataset": dataset})
    assert "50% in 'town'" in warnings_of(child)["unknown_values"]


def test_new_users_are_learnt_and_the_old_are_kept(cluster):
    columns = {"target": "stars", "user": "who", "item": "what"}
    early, late = (
        [row for row in ratings() if (row["who"] < 120) == is_early] for is_early in (1, 0)
    )
    first = cluster.run(
        {"dataset": {"id": upload(cluster, early)} | columns, "batch_size": 16, "seed": 1}
    )
    spec = {"init_from": first["id"], "dataset": upload(cluster, late), "batch_size": 16}
    child = cluster.run(spec)
    rows = [{"who": user, "what": "item-2"} for user in (100, 101, 130, 131)]
    answers = [answer["prediction"] for answer in predict(cluster, child, rows)]
    assert answers == pytest.approx([5, 3, 5, 3], abs=0.7)


def test_new_words_come_after_the_old(cluster):
    def dataset(good, bad):
        rows = reviews(100, [good], [bad], ["the", "a", "film", "was", "plot", "it", "so"], " ")
        return {"id": upload(cluster, rows), "target": "label", "text": "review"}

    first = cluster.run({"dataset": dataset("great", "awful"), "epochs": 1})
    child = cluster.run(STILL | {"init_from": first["id"], "dataset": dataset("superb", "dull")})
    old, new = (
        json.loads(cluster.artifact(job["id"], "model.json"))["inputs"]["vocabulary"]
        for job in (first, child)
    )
    assert new[: len(old)] == old
    assert "superb" in new[len(old) :]
    before, after = (weights_of(cluster, job)["ngrams.weight"] for job in (first, child))
    assert torch.equal(after[: len(before)], before)
    assert len(after) == len(new) + 1
