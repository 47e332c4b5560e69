"""Data on which a job would succeed with scores or predictions that mislead."""

import io
from random import Random

import numpy as np
import pytest

from tests.support.uploads import coloured_images, houses, predict, upload, zipped
from trainport.defaults import resolve
from trainport.refusal import Refusal
from trainport.spec import JobSpec


def noise(count, seed=0):
    random = Random(seed)
    return [
        {"x": random.random(), "note": f"n{random.randrange(9)}", "label": random.choice("ab")}
        for _ in range(count)
    ]


def twin_warning(cluster, dataset):
    job = cluster.run({"dataset": dataset, "epochs": 1, "seed": 1})
    return next((w["message"] for w in job["warnings"] if w["code"] == "duplicate_rows"), None)


def test_repeated_rows_are_counted(cluster):
    message = twin_warning(cluster, {"id": upload(cluster, noise(100) * 5), "target": "label"})
    assert message.startswith("50 of the 50 validation rows have a twin")
    assert "dataset.validation" in message
    assert twin_warning(cluster, {"id": upload(cluster, houses(300)), "target": "price"}) is None


def test_twins_are_found_in_another_upload(cluster):
    other = upload(cluster, noise(100)[40:47] + noise(13, seed=1))
    dataset = {"id": upload(cluster, noise(100)), "target": "label", "validation": other}
    assert twin_warning(cluster, dataset).startswith("7 of the 20 validation rows")


def test_twins_are_found_among_images_and_arrays(cluster):
    train = coloured_images(12, "train/")
    copies = {name.replace("train/", "val/"): train[name] for name in list(train)[::6]}
    assert twin_warning(cluster, upload(cluster, zipped(train | copies))).startswith("6 of the 6 ")

    content, x = io.BytesIO(), np.random.default_rng(0).random((50, 3))
    np.savez(content, x=np.tile(x, (6, 1)), y=np.tile(np.arange(50) % 2, 6))
    assert twin_warning(cluster, upload(cluster, content.getvalue())).startswith("30 of the 30 ")


@pytest.mark.parametrize("sign", [1, -1], ids=["prices", "debts"])
def test_a_long_tailed_target_is_not_predicted_past_its_short_end(cluster, sign):
    random = Random(0)
    rows = [{"x": (x := random.gauss(0, 1)), "y": sign * 100 * np.exp(1.5 * x)} for _ in range(300)]
    dataset = {"id": upload(cluster, rows), "target": "y", "validation": 0}
    job = cluster.run({"dataset": dataset, "model": "linear", "epochs": 100})
    low, high = (sign * row["prediction"] for row in predict(cluster, job, [{"x": -2}, {"x": 99}]))
    sizes = [abs(row["y"]) for row in rows]
    assert low == pytest.approx(min(sizes))
    assert high > max(sizes)


def test_an_evenly_spread_target_is_still_extrapolated(cluster):
    rows = [{"x": x + 0.5, "y": 2 * x + 1.5} for x in range(100, 300)]
    dataset = {"id": upload(cluster, rows), "target": "y", "features": ["x"]}
    job = cluster.run({"dataset": dataset, "model": "linear", "epochs": 100})
    assert predict(cluster, job, [{"x": -50}])[0]["prediction"] == pytest.approx(-99.5, abs=5)


@pytest.mark.parametrize(
    ("dataset", "hidden", "size"),
    [
        ("synthetic", [65_536] * 5, "69 GB"),
        ({"name": "cifar10", "image_size": 2048}, [2048], "34 GB"),
    ],
)
def test_an_mlp_too_large_to_train_is_refused_with_its_size(dataset, hidden, size):
    with pytest.raises(Refusal, match=size):
        resolve(JobSpec(dataset=dataset, model={"name": "mlp", "hidden": hidden}), drawn_seed=0)
