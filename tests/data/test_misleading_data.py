"""Data on which a job would succeed with scores or predictions that mislead."""

import io
from random import Random

import numpy as np
import pytest
from PIL import Image

from tests.support.uploads import coloured_images, encoded, houses, predict, upload, zipped
from trainport.defaults import resolve
from trainport.images import deep_values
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
    message = twin_warning(cluster, {"id": upload(cluster, noise(20) * 25), "target": "label"})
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


@pytest.mark.parametrize(("sign", "spread"), [(1, 1.5), (1, 0.5), (-1, 1)])
def test_a_long_tailed_target_is_not_predicted_past_its_short_end(cluster, sign, spread):
    random = Random(0)
    rows = [
        {"x": (x := random.gauss(0, 1)), "y": sign * 100 * np.exp(spread * x)} for _ in range(300)
    ]
    dataset = {"id": upload(cluster, rows), "target": "y", "validation": 0}
    job = cluster.run({"dataset": dataset, "model": "linear", "epochs": 100, "seed": 1})
    low, high = (sign * row["prediction"] for row in predict(cluster, job, [{"x": -3}, {"x": 99}]))
    sizes = [abs(row["y"]) for row in rows]
    assert low == pytest.approx(min(sizes))
    assert high > max(sizes)


def test_a_value_of_an_array_that_never_varied_has_no_effect_and_is_named(cluster):
    content, x = io.BytesIO(), np.random.default_rng(0).random((50, 3))
    x[:, 1] = 5
    np.savez(content, x=x, y=x[:, 0])
    job = cluster.run({"dataset": upload(cluster, content.getvalue()), "model": "linear"})
    assert "x[:, 1]" in job["warnings"][0]["message"]
    same, other, moved = predict(cluster, job, [[0.5, 5, 0], [0.5, 60, 0], [0.9, 5, 0]])
    assert same == other != moved


def test_a_few_numbers_that_may_be_codes_are_not_regressed_in_silence(cluster):
    rows = [{"x": number / 7, "y": ["250.0", "401.9", "428.0"][number % 3]} for number in range(60)]
    spec = {"dataset": {"id": upload(cluster, rows), "target": "y"}}
    for task, codes in [({}, ["may_be_classes"]), ({"task": "regression"}, [])]:
        checked = cluster.call("POST", "/v1/jobs?dry_run=true", json=spec | task).json()
        assert [warning["code"] for warning in checked["warnings"]] == codes


@pytest.mark.parametrize(
    ("dtype", "levels", "mark"),
    [
        (np.float32, (0.2, 0.8), -9999),
        (np.float32, (3, 9), -3.4e38),
        (np.uint16, (40, 200), 65_535),
    ],
)
def test_a_mark_for_no_data_does_not_set_the_scale_of_deep_images(dtype, levels, mark):
    for level in levels:
        pixels = np.full((16, 16), level, dtype)
        pixels[:3] = mark
        assert set(deep_values(encoded(Image.fromarray(pixels), "TIFF"))) == {dtype(level)}


def test_an_evenly_spread_target_is_still_extrapolated(cluster):
    rows = [{"x": x + 0.5, "y": 2 * x + 1.5} for x in range(100, 300)]
    dataset = {"id": upload(cluster, rows), "target": "y", "features": ["x"]}
    job = cluster.run({"dataset": dataset, "model": "linear", "epochs": 200, "seed": 1})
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
