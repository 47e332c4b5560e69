"""timm's models, frozen backbones, a table's labels, and the ways to make an image square."""

import base64
import json

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file

from tests.support.cluster import on
from tests.support.hub import COMMIT, SMALL, repository, write_vit
from tests.support.in_process import ingest, request_for
from tests.support.plain_loop import losses_of, weights_of
from tests.support.uploads import coloured_images, encoded, predict, to_csv, upload, zipped
from trainport.defaults import resolve
from trainport.metadata import ImageInputs
from trainport.refusal import Refusal
from trainport.spec import JobSpec
from trainport_worker.data import batches_to_predict, load_data
from trainport_worker.models import initial_model
from trainport_worker.models.frozen import Frozen
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.tasks import TASKS

ID = "ds_" + "0" * 20
PHOTOS = zipped(coloured_images(8))
VIT = {"patch_size": 8, "embed_dim": 12, "depth": 1, "num_heads": 2, "drop_rate": 0.5}
PREPROCESSING = {
    "input_size": [3, 16, 16],
    "fixed_input_size": True,
    "interpolation": "bicubic",
    "crop_pct": 0.8,
    "mean": [0.4, 0.5, 0.6],
    "std": [0.3, 0.2, 0.1],
}


def write_timm(folder, architecture="vit_tiny_patch16_224"):
    torch.manual_seed(0)
    model = timm.create_model(architecture, img_size=16, num_classes=7, **VIT)
    config = {"architecture": architecture, "model_args": VIT, "pretrained_cfg": PREPROCESSING}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def set_up(folder, stored, model, **dataset):
    spec = JobSpec(dataset={"id": ID, "validation": 0, **dataset}, model=model)
    spec = resolve(spec, drawn_seed=0, manifests={ID: stored.manifest})
    context = Context(request_for(spec, folder, stored, folder), Hardware(), print)
    data = load_data(context)
    return data, initial_model(TASKS[data.task](data, context).metadata, context)


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    """Wide images that go from black on the left to white on the right."""
    image = Image.linear_gradient("L").rotate(90).resize((128, 64)).convert("RGB")
    content = zipped({f"{label}/1.png": encoded(image) for label in "ab"})
    return image, ingest(content, tmp_path_factory.mktemp("ramps"))


@pytest.mark.parametrize(
    "architecture", ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"]
)
def test_a_timm_model_has_its_weights_and_its_preprocessing(tmp_path, ramps, architecture):
    published = write_timm(tmp_path / "vit", architecture).state_dict()
    data, model = set_up(tmp_path, ramps[1], {"name": "timm", "repo": "vit", "freeze": True})
    own = model.saved_state()
    differing = {name for name in own if not own[name].equal(published[name])}
    assert not model.head()[1].weight.any()
    assert differing == model.trained_parameters().keys() == {n for n in own if "head" in n}
    settings = {key: PREPROCESSING[key] for key in PREPROCESSING.keys() - {"fixed_input_size"}}
    (ours,), _ = data.train.dataset.load(torch.tensor([0]), training=False)
    wanted = timm.data.create_transform(**settings)(ramps[0])
    torch.testing.assert_close(ours[0], wanted, atol=0.05, rtol=0)


def test_a_hub_model_has_its_repositorys_crop_and_interpolation(tmp_path, ramps):
    write_vit(tmp_path / "vit")
    processor = transformers.BitImageProcessor(
        size={"shortest_edge": 20}, crop_size={"height": 16, "width": 16}, resample=3
    )
    processor.save_pretrained(tmp_path / "vit")
    data, _ = set_up(tmp_path, ramps[1], {"name": "huggingface", "repo": "vit"})
    assert data.inputs.interpolation == "bicubic"
    (ours,), _ = data.train.dataset.load(torch.tensor([0]), training=False)
    wanted = processor(ramps[0], return_tensors="pt").pixel_values
    torch.testing.assert_close(ours, wanted, atol=0.05, rtol=0)


def test_a_timm_repository_that_cannot_work_gets_the_mend(tmp_path, ramps):
    write_timm(tmp_path / "vit")
    stored, model = ramps[1], {"name": "timm", "repo": "vit"}
    with pytest.raises(Refusal, match="Set this to timm"):
        set_up(tmp_path, stored, {"name": "huggingface", "repo": "timm/resnet18.a1_in1k"})
    with pytest.raises(JobFailure, match=r"Set model\.name to timm"):
        set_up(tmp_path, stored, model | {"name": "huggingface"})
    with pytest.raises(JobFailure, match=r"Remove dataset\.image_size"):
        set_up(tmp_path, stored, model, image_size=32)
    (tmp_path / "vit/model.safetensors").rename(tmp_path / "vit/pytorch_model.bin")
    with pytest.raises(JobFailure, match="Other formats are not read"):
        set_up(tmp_path, stored, model)


@pytest.mark.parametrize(
    ("fit", "left", "corner"), [(None, 0.25, 0.25), ("stretch", 0, 0), ("pad", 0, 0.5)]
)
def test_an_image_is_made_square_alike_in_training_and_prediction(
    tmp_path, ramps, fit, left, corner
):
    stored = ramps[1]
    data, model = set_up(tmp_path, stored, "small_cnn", fit=fit)
    (trained,), _ = data.train.dataset.load(torch.arange(2), training=False)
    shades = trained[0, 0] * data.inputs.std[0] + data.inputs.mean[0]
    assert [shades[32, 0].item(), shades[0, 0].item()] == pytest.approx([left, corner], abs=0.02)
    kept = json.loads(model.metadata.model_dump_json())
    assert kept["format_version"] == (2 if fit else 1)
    if fit is None:  # As release 0.1.0 wrote it.
        del kept["inputs"]["fit"], kept["inputs"]["crop_share"], kept["inputs"]["interpolation"]
    [(predicted,)] = batches_to_predict(stored, None, ImageInputs(**kept["inputs"]), Hardware())
    assert predicted.equal(trained)


def test_an_image_without_a_row_is_not_one_without_labels(tmp_path):
    files = {
        f"{name}.png": encoded(Image.new("L", (8, 8))) for name in ("a/1", "a/2", "b/3", "b/4")
    }
    stored = ingest(zipped(files | {"t.csv": "file,tags\n4,red|big\n2,\n1,red\n"}), tmp_path)
    data, _ = set_up(tmp_path, stored, "linear", target="tags", label_separator="|")
    assert (data.task, data.classes) == ("multilabel", ["big", "red"])
    assert data.train.dataset.targets[data.train.indices].tolist() == [[0, 1], [0, 0], [1, 1]]


class Text(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.inner = transformers.AutoModelForSequenceClassification.from_config(config)

    def forward(self, ids):
        return self.inner(ids).logits


def text_model(kind, **sizes):
    model = Text(transformers.AutoConfig.for_model(kind, vocab_size=9, pad_token_id=0, **sizes))
    model.inner.base_model.requires_grad_(False)
    return model, torch.randint(1, 9, (3, 5))


def vision_model(name):
    model = torchvision.models.get_model(name, num_classes=4).requires_grad_(False)
    model.classifier[1].requires_grad_(True)
    return model, torch.randn(3, 3, 48, 48)


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (lambda: text_model("distilbert", dim=8, n_layers=1, n_heads=2, hidden_dim=8), 2),
        (lambda: text_model("roberta", **SMALL), 2),
        (lambda: text_model("gpt2", n_embd=8, n_layer=1, n_head=2), 0),
        (lambda: vision_model("mnasnet0_5"), 1),
        (lambda: vision_model("squeezenet1_1"), 0),
    ],
)
def test_a_head_takes_features_only_where_that_gives_the_same_outputs(make, layers):
    model, inputs = make()
    frozen = Frozen(model)
    trained = {n.rpartition(".")[0] for n, w in model.named_parameters() if w.requires_grad}
    wanted = frozen(inputs)
    with frozen.giving_features(trained):
        features = frozen(inputs)
    assert len(frozen.head) == layers
    frozen.takes_features = bool(layers)
    assert frozen(features if layers else inputs).equal(wanted)


@pytest.fixture(scope="module")
def frozen_job(cluster):
    write_timm(repository(cluster, "timm"))
    return {
        "model": {"name": "timm", "repo": "tests/timm", "freeze": True},
        "dataset": {"id": upload(cluster, PHOTOS), "validation": 0.25},
        "optimizer": {"lr": 0.05},
        "schedule": "constant",
        "batch_size": 6,
        "micro_batch_size": 2,
        "epochs": 6,
        "seed": 1,
    }


def test_kept_features_leave_a_public_set_its_pictures(cluster, frozen_job):
    dataset = {"name": "fashion_mnist", "limit": 8, "augment": False}
    job = cluster.run(frozen_job | {"dataset": dataset, "epochs": 2})
    assert "ran once for each row" in cluster.call("GET", f"/v1/jobs/{job['id']}/logs").text
    worst = cluster.call("GET", f"/v1/jobs/{job['id']}/report").json()["worst"]
    assert worst[0]["picture"].startswith("data:image/jpeg")


def test_kept_features_change_neither_the_result_nor_its_exactness(cluster, frozen_job):
    spec = frozen_job | {"deterministic": True}
    calm = cluster.run(spec)
    assert "ran once for each row" in cluster.logs(calm["id"])
    assert calm["spec"]["model"]["revision"] == COMMIT
    job_id = cluster.run(spec | {"max_steps": 4} | on("ddp", 3))["id"]
    cluster.call("POST", f"/v1/jobs/{job_id}/resume", json={"max_steps": 99} | on("ddp", 2))
    moved = cluster.wait(job_id)
    torch.testing.assert_close(
        weights_of(cluster, moved), weights_of(cluster, calm), atol=0, rtol=0
    )

    one_pass = cluster.run(frozen_job | {"epochs": 1})
    assert "ran once" not in cluster.logs(one_pass["id"])
    assert losses_of(one_pass) == pytest.approx(losses_of(calm)[:1], abs=1e-5)
    red = base64.b64encode(encoded(Image.new("RGB", (30, 20), (220, 30, 30)))).decode()
    assert predict(cluster, calm, [red])[0]["prediction"] == "red"
    for strategy in ("dp", "fsdp"):
        spread = cluster.run(frozen_job | on(strategy, 2))
        assert losses_of(spread) == pytest.approx(losses_of(calm), abs=1e-4)


def test_images_learn_a_number_from_their_table(cluster):
    shades = range(0, 256, 8)
    files = {f"{n}.png": encoded(Image.new("L", (8, 8), n)) for n in shades}
    files["labels.csv"] = to_csv([{"image": n, "lux": 1000 + n} for n in reversed(shades)])
    dataset = {"id": upload(cluster, zipped(files)), "target": "lux"}
    job = cluster.run({"dataset": dataset, "model": "linear", "epochs": 60, "seed": 1})
    (answer,) = predict(cluster, job, encoded(Image.new("L", (8, 8), 204)))
    assert answer["prediction"] == pytest.approx(1204, abs=10)
