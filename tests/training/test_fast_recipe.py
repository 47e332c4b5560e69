"""`fast_cnn` and `muon`."""

import base64

import onnxruntime
import pytest
import torch
from PIL import Image

from tests.support.cluster import on
from tests.support.plain_loop import losses_of
from tests.support.uploads import encoded, predict
from trainport.defaults import resolve
from trainport.metadata import ImageInputs
from trainport.refusal import Refusal
from trainport.spec import JobSpec
from trainport_worker.data.dataset import FeedDataset
from trainport_worker.data.pixels import Augmentation, PixelFeed
from trainport_worker.models.fast_cnn import Whitening
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.training.muon import Muon

FAST = {
    "model": {"name": "fast_cnn", "hidden": [8, 16]},
    "dataset": {"name": "fashion_mnist", "limit": 48},
    "schedule": "constant",
    "deterministic": True,
    "batch_size": 16,
    "micro_batch_size": 6,
    "epochs": 4,
    "seed": 1,
}


def resolved(**spec):
    return resolve(JobSpec(**{"dataset": "cifar10", "model": "fast_cnn"} | spec), drawn_seed=0)


def test_the_recipe_is_the_default_and_each_part_can_be_turned_off():
    usual = resolved()
    assert usual == resolved(optimizer="muon") == resolved(**usual.model_dump())
    assert (usual.dataset.augment, usual.model.flip_average) == (True, True)
    assert usual.loss.label_smoothing == 0.2
    plain = resolved(dataset={"name": "cifar10", "augment": False}, loss={"label_smoothing": 0})
    assert (plain.model.flip_average, plain.loss.label_smoothing) == (False, 0)
    assert not resolved(dataset="mnist").model.flip_average


def test_what_cannot_work_is_refused_with_the_reason():
    with pytest.raises(Refusal, match="muon needs the whole of its gradient"):
        resolved(parallel="fsdp")
    with pytest.raises(Refusal, match="need a side above 32"):
        resolved(model={"name": "fast_cnn", "hidden": [8] * 5})


def test_muon_follows_torchs_on_a_matrix_and_adamw_on_the_rest():
    torch.manual_seed(0)
    first = [torch.randn(12, 20), torch.randn(20, 12), torch.randn(7)]
    ours, theirs = ([each.clone().requires_grad_() for each in first] for _ in range(2))
    groups = [{"params": ours[:2], "is_hidden": True}, {"params": ours[2:], "is_hidden": False}]
    optimizers = [
        Muon([group | {"weight_decay": 0.1} for group in groups], 0.1, 0.9),
        torch.optim.Muon(theirs[:2], 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[2:], 0.1, weight_decay=0.1),
    ]
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimizer in optimizers:
            optimizer.step()
    for start, one, other in zip(first, ours, theirs, strict=True):
        # torch's computes in bfloat16.
        assert (one - other).norm() < 0.03 * (other - start).norm()


def test_whitened_patches_have_no_correlation():
    torch.manual_seed(0)
    images = torch.randn(64, 3, 9, 9).cumsum(2).cumsum(1) + 2
    whitening = Whitening(3)
    whitening.fit(images)
    outputs = torch.conv2d(images, whitening.filters, whitening.shift)[:, :12]
    components = outputs.transpose(0, 1).flatten(1)
    torch.testing.assert_close(components @ components.T / 64**2, torch.eye(12), atol=0.02, rtol=0)


def test_each_image_is_mirrored_in_every_other_epoch():
    pixels = torch.zeros(6, 16, 16, 1, dtype=torch.uint8)
    pixels[:, :, :8] = 255
    inputs = ImageInputs(channels=1, size=16, crop_size=16, mean=[0], std=[1])
    feed = PixelFeed(pixels.__getitem__, inputs, Hardware(), Augmentation.of(resolved()))
    dataset, sides = FeedDataset(feed, torch.zeros(6), Hardware()), []
    for dataset.epoch in (1, 2, 3):
        sides.append(dataset.load(torch.arange(6), training=True).inputs[0][:, 0, 8, 3].round())
    assert sides[0].sum() == 3
    assert sides[0].tolist() == (1 - sides[1]).tolist() == sides[2].tolist()


def test_it_learns_resumes_exactly_on_other_devices_predicts_and_exports(cluster):
    calm = cluster.run(FAST)
    assert losses_of(calm)[-1] < losses_of(calm)[0]
    job_id = cluster.run(FAST | {"max_steps": 5} | on("ddp", 3))["id"]
    cluster.call("POST", f"/v1/jobs/{job_id}/resume", json={"max_steps": 99} | on("ddp", 2))
    assert cluster.wait(job_id)["status"] == "succeeded"
    last = "last.safetensors"
    assert cluster.artifact(job_id, last) == cluster.artifact(calm["id"], last)

    image = Image.linear_gradient("L").resize((28, 28)).rotate(70)
    sides = [image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)]
    one, other = predict(cluster, calm, [base64.b64encode(encoded(s)).decode() for s in sides])
    assert one["probabilities"] == pytest.approx(other["probabilities"], abs=1e-5)
    session = onnxruntime.InferenceSession(cluster.artifact(calm["id"], "model.onnx"))
    assert session.run(None, {"inputs": torch.randn(5, 1, 28, 28).numpy()})[0].shape == (5, 10)


def test_muon_trains_another_model(cluster):
    spec = {"model": {"name": "mlp", "hidden": [16, 16]}, "epochs": 3, "seed": 1}
    spec |= {
        "dataset": {"name": "synthetic", "classes": 3},
        "optimizer": {"name": "muon", "lr": 0.02},
    }
    first, *_, last = losses_of(cluster.run(spec | on("dp", 2)))
    assert last < 0.8 * first
