import base64
import json

import pytest
import safetensors.torch
import torch
import torchvision
from PIL import ExifTags, Image

from tests.support.cluster import Cluster, on
from tests.support.plain_loop import assert_same_result, weights_of
from tests.support.uploads import (
    COLOURS,
    coloured_images,
    documented,
    encoded,
    predict,
    upload,
    zipped,
)
from tests.support.workers import TEST_IMAGES
from trainport.catalogue import PRETRAINED_IMAGE_SIZES, TORCHVISION_MODELS, USUAL_IMAGE_SIZE
from trainport_worker.models.torchvision_classifier import imagenet_weights

FILES = coloured_images(12, "photos/train/") | coloured_images(4, "photos/val/", ["red", "green"])
QUICK = {"epochs": 8, "batch_size": 12, "seed": 1}


@pytest.fixture(scope="module")
def photos(cluster):
    return upload(cluster, zipped(FILES))


def swatch(name):
    return encoded(Image.new("RGB", (300, 200), COLOURS[name]))


def as_text(content):
    return base64.b64encode(content).decode()


def test_every_mode_and_size_trains_and_classes_are_mapped_by_name(cluster, photos):
    job = cluster.run(QUICK | {"dataset": {"id": photos, "augment": True}} | on("dp", 2))
    assert (job["best"]["samples"], job["best"]["val_samples"]) == (36, 8)
    assert job["best"]["metrics"]["val_accuracy"] == 1
    answers = predict(cluster, job, zipped({f"{name}.png": swatch(name) for name in COLOURS}))
    assert {row["file"]: row["prediction"] for row in answers} == {f"{c}.png": c for c in COLOURS}


def test_augmented_images_give_one_result_on_any_number_of_ranks(cluster, photos):
    spec = {"dataset": {"id": photos, "augment": True}, "optimizer": "sgd", "micro_batch_size": 4}
    # Without BatchNorm, whose variance rounds differently on one thread and on two.
    spec |= QUICK | {"epochs": 2, "model": "linear"}
    assert_same_result(cluster, cluster.run(spec | on("ddp", 3)), cluster.run(spec))


def test_a_turned_photo_is_upright_in_training_and_in_prediction(cluster):
    def photo(label, shade, *, turned):
        image = Image.new("L", (16, 16))
        image.paste(shade, (0, 0, 16, 8) if label == "top" else (0, 8, 16, 16))
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 3 if turned else 1
        return encoded(image.rotate(180 * turned), "JPEG", exif=exif)

    labels = ["top", "bottom"]
    files = {f"{c}/{n}.jpg": photo(c, 200 + n, turned=True) for c in labels for n in range(10)}
    job = cluster.run(QUICK | {"dataset": upload(cluster, zipped(files)), "model": "linear"})
    rows = [as_text(photo(label, 255, turned=turned)) for turned in (0, 1) for label in labels]
    assert [row["prediction"] for row in predict(cluster, job, rows)] == 2 * labels


def test_dim_16_bit_images_are_told_apart_in_training_and_in_prediction(cluster):
    def scan(level):
        return encoded(Image.new("I;16", (32, 8), level))

    levels = {"dim": 40, "bright": 200}
    files = {f"{c}/{n}.png": scan(level + n) for c, level in levels.items() for n in range(10)}
    job = cluster.run(QUICK | {"dataset": upload(cluster, zipped(files)), "model": "linear"})
    assert any("crops 75%" in warning["message"] for warning in job["warnings"])
    answers = predict(cluster, job, [as_text(scan(level)) for level in levels.values()])
    assert [answer["prediction"] for answer in answers] == list(levels)


def test_a_built_in_sets_model_predicts_its_own_score(cluster):
    job = cluster.run({"dataset": {"name": "fashion_mnist", "image_size": 20}, "epochs": 2})
    images, labels = TEST_IMAGES
    answers = predict(cluster, job, [as_text(encoded(Image.fromarray(image))) for image in images])
    shares = [row["probabilities"][str(label)] for row, label in zip(answers, labels, strict=True)]
    assert -torch.tensor(shares).log().mean() == pytest.approx(job["best"]["val_loss"], abs=1e-4)


def send_weights(cluster, model):
    file = ("weights.safetensors", safetensors.torch.save(model.state_dict()))
    return cluster.call("POST", "/v1/files", files={"file": file}).json()["id"]


def test_frozen_weights_stay_and_only_a_new_head_learns(cluster, photos, tmp_path, monkeypatch):
    torch.manual_seed(0)
    trained = torchvision.models.resnet18()
    model = {"name": "resnet18", "weights": send_weights(cluster, trained), "freeze": True}
    dry = cluster.call("POST", "/v1/jobs?dry_run=true", json={"dataset": photos, "model": model})
    assert dry.json()["spec"]["dataset"]["image_size"] == 224

    spec = QUICK | {"dataset": {"id": photos, "image_size": 32}, "optimizer": {"lr": 0.01}}
    job = cluster.run(spec | {"model": model} | on("ddp", 2))
    before, after = trained.state_dict(), weights_of(cluster, job)
    assert [name for name in before if not torch.equal(before[name], after[name])] == [
        "fc.weight",
        "fc.bias",
    ]
    assert json.loads(cluster.artifact(job["id"], "model.json"))["inputs"]["std"][0] == 0.229
    by_hand = documented(cluster, job, tmp_path, monkeypatch)["classify_image"]
    for name in COLOURS:
        (tmp_path / "image").write_bytes(swatch(name))
        assert by_hand("image") == name

    wrong = cluster.wait(cluster.submit(spec | {"model": model | {"name": "resnet34"}}))
    assert wrong["error"]["code"] == "invalid_model"
    assert "layer1.2.conv1.weight" in wrong["error"]["message"]


def test_imagenet_weights_that_cannot_be_fetched_say_where_to_put_them(cluster, photos):
    model = {"name": "squeezenet1_0", "weights": "imagenet"}
    job = cluster.wait(
        cluster.submit({"dataset": {"id": photos, "image_size": 32}, "model": model})
    )
    assert job["error"]["code"] == "invalid_model"
    assert "/checkpoints" in job["error"]["message"]


def test_the_catalogues_image_sizes_are_those_of_torchvisions_weights():
    for name in TORCHVISION_MODELS:
        (size,) = imagenet_weights(name).transforms().crop_size
        assert PRETRAINED_IMAGE_SIZES.get(name, USUAL_IMAGE_SIZE) == size, name


def test_a_folder_is_read_in_place_within_the_cache_limit_and_a_change_is_noticed(
    cluster, photos, tmp_path
):
    def spec(dataset_id, size):
        dataset = {"id": dataset_id, "image_size": size, "augment": True}
        return QUICK | {"dataset": dataset, "epochs": 2, "deterministic": True}

    decoded_once = cluster.artifact(cluster.run(spec(photos, 32))["id"], "last.safetensors")
    root, limit = tmp_path / "shared", 100_000
    for name, content in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    with Cluster(tmp_path, data_root=root) as cluster:
        worker = cluster.add_worker(data_root=root, cache_limit=limit)
        folder = cluster.call("POST", "/v1/datasets", json={"path": "photos"}).json()["id"]

        def train(size, **changes):
            return cluster.wait(cluster.submit(spec(folder, size) | changes))

        def cached_bytes():
            files = (worker.settings["data_dir"] / "cache" / "files").iterdir()
            return sum(path.stat().st_size for path in files)

        for size in (16, 17, 18, 19):
            assert "streamed" not in cluster.logs(train(size)["id"])
            assert 44 * 3 * size**2 < cached_bytes() <= limit

        (root / "photos/notes.txt").write_text("Taken in May.")
        streamed = train(32, **on("ddp", 2))
        assert "streamed" in cluster.logs(streamed["id"])
        assert cluster.artifact(streamed["id"], "last.safetensors") == decoded_once
        (root / "photos/train/red/0.JPG").unlink()
        changed = train(16)
        assert changed["error"]["code"] == "dataset_unavailable"
        assert "'train/red/0.JPG' is gone" in changed["error"]["message"]
