"""A user's model, loss and dataset give what a plain loop gives, on any number of ranks."""

import io
import os
import random
import tarfile
import time

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.cluster import on, wait_until
from tests.support.own_code import own
from tests.support.plain_loop import (
    TOLERANCE,
    assert_matches_plain_loop,
    losses_of,
    weights_of,
)
from tests.support.uploads import houses, predict, upload, zipped
from trainport.spec import DatasetSpec, ResolvedSpec
from trainport_worker.data.split import split_rows
from trainport_worker.data.synthetic import generate
from trainport_worker.runtime.seeds import epoch_order

CLASSES = {"name": "synthetic", "samples": 23, "features": 6, "classes": 3}
SGD = {
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "epochs": 5,
    "batch_size": 7,
    "seed": 3,
}


class Awkward(nn.Module):
    """It has a layer that is never called, a child named `module`, and tied weights."""

    def __init__(self, in_features, num_classes):
        super().__init__()
        self.module = nn.Linear(in_features, in_features)
        self.twin = nn.Linear(in_features, in_features)
        self.twin.weight = self.module.weight
        self.unused = nn.Linear(3, 3)
        self.head = nn.Linear(in_features, num_classes)

    def forward(self, x):
        return self.head(self.twin(self.module(x).tanh()))


class Choosy(nn.Module):
    """Only rare rows go through `rare`, so some micro-batches and whole batches never call it."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(6, 6)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        chosen = x[:, 0] > 1
        if chosen.any():
            x = torch.where(chosen[:, None], self.rare(x), x)
        return self.head(x)


class Line(nn.Module):
    def __init__(self, flat):
        super().__init__()
        self.layer, self.flat = nn.Linear(6, 1), flat

    def forward(self, x):
        return self.layer(x).squeeze(1) if self.flat else self.layer(x)


@pytest.mark.parametrize(("strategy", "devices"), [("dp", 3), ("ddp", 3)])
def test_class_weights_decay_and_an_unused_layer_on_ragged_batches(cluster, strategy, devices):
    spec = {"model": own(Awkward), "dataset": CLASSES, "loss": {"class_weights": [1, 10, 0.5]}}
    job = cluster.run(spec | SGD | on(strategy, devices))
    assert_matches_plain_loop(cluster, job, build=lambda _: Awkward(6, 3))
    Awkward(6, 3).load_state_dict(weights_of(cluster, job, "model.safetensors"), strict=True)


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 1}, {"deterministic": True}])
def test_a_layer_that_only_some_batches_call(cluster, options):
    job = cluster.run({"model": own(Choosy), "dataset": CLASSES} | SGD | on("ddp", 3) | options)
    assert_matches_plain_loop(cluster, job, build=lambda _: Choosy())


@pytest.mark.parametrize("flat", [True, False])
def test_a_regression_output_with_or_without_its_last_axis(cluster, flat):
    dataset = {"name": "synthetic", "samples": 23, "features": 6}
    job = cluster.run({"model": own(Line, flat=flat), "dataset": dataset} | SGD | on("ddp", 2))
    assert_matches_plain_loop(cluster, job, build=lambda _: Line(False))
    assert isinstance(predict(cluster, job, [[0.0] * 6])[0]["prediction"], float)


class Pairs:
    def __init__(self, form):
        generator = torch.Generator().manual_seed(0)
        self.form, self.left = form, torch.randn(23, 4, generator=generator)
        self.right = torch.randint(5, (23,), generator=generator)

    def __len__(self):
        return 23

    def __getitem__(self, index):
        left, right = self.left[index].double().numpy(), int(self.right[index])
        x = (left, right) if self.form == "tuple" else {"right": right, "left": left}
        return x, {"size": float(left.sum()), "side": right % 2}


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body = nn.Embedding(5, 4), nn.Linear(4, 3)

    def forward(self, left, right):
        hidden = self.body(left + self.embedding(right))
        return {"size": hidden[:, 0], "side": hidden[:, 1:]}


class TwoHeadsOfOneDict(TwoHeads):
    def forward(self, batch):
        return super().forward(batch["left"], batch["right"])


def both_losses(outputs, targets, balance):
    side = F.cross_entropy(outputs["side"], targets["side"], reduction="none")
    return side + balance * (outputs["size"] - targets["size"]).abs()


def train_two_heads_plainly():
    data = Pairs("tuple")
    torch.manual_seed(SGD["seed"])
    model = TwoHeads()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01)
    for epoch in range(1, SGD["epochs"] + 1):
        for rows in epoch_order(23, SGD["seed"], epoch).split(SGD["batch_size"]):
            left, right = data.left[rows], data.right[rows]
            optimizer.zero_grad()
            targets = {"size": left.sum(1), "side": right % 2}
            both_losses(model(left, right), targets, 0.5).mean().backward()
            optimizer.step()
    return model


@pytest.mark.parametrize(
    ("form", "model", "strategy"),
    [("tuple", TwoHeads, "ddp"), ("dict", TwoHeads, "dp"), ("dict", TwoHeadsOfOneDict, "ddp")],
)
def test_several_inputs_outputs_and_targets(cluster, form, model, strategy):
    spec = {
        "model": own(model, TwoHeads),
        "dataset": own(Pairs, form=form) | {"validation": 0},
        "loss": own(both_losses, balance=0.5),
    }
    job = cluster.run(spec | SGD | on(strategy, 2))
    plain = train_two_heads_plainly()
    torch.testing.assert_close(weights_of(cluster, job), dict(plain.state_dict()), **TOLERANCE)

    left = [0.5, -1, 0, 2]
    rows = [[left, 3] if form == "tuple" else {"left": left, "right": 3}]
    expected = plain(torch.tensor([left]), torch.tensor([3]))
    (row,) = predict(cluster, job, rows)
    assert row["prediction"]["side"] == pytest.approx(expected["side"][0].tolist(), abs=1e-4)
    if strategy == "dp":
        session = onnxruntime.InferenceSession(cluster.artifact(job["id"], "model.onnx"))
        size, _ = session.run(None, {"left": np.float32([left]), "right": np.int64([3])})
        assert size[0] == pytest.approx(expected["size"].item(), abs=1e-4)
        reply = cluster.http.post(f"/v1/jobs/{job['id']}/predict", json={"inputs": [[1, 2]]})
        assert reply.status_code == 422
        assert "['right', 'left']" in reply.json()["detail"]


class Noisy:
    classes = ("low", "high")

    def __init__(self, rows=24, seconds=0.0):
        self.x, self.seconds = torch.randn(rows, 3), seconds

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        noise = torch.randn(3) + np.random.rand() + random.random()
        if index == 0:
            print(f"drew {noise[0]:.6f}")
        return self.x[index] + 0.1 * noise, int(self.x[index, 0] > 0)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Linear(8, 2))

    def forward(self, x):
        x = F.dropout(x, 0.2, self.training)
        return self.layers(x * random.uniform(0.5, 1) if self.training else x)


def test_random_draws_depend_on_neither_ranks_nor_loaders_nor_a_pause(cluster):
    def spec(**args):
        dataset = own(Noisy, **args) | {"validation_args": {"rows": 9}}
        return {"model": own(Dropping), "dataset": dataset, "deterministic": True} | SGD

    calm = cluster.run(spec())
    assert len(set(cluster.logs(calm["id"]).split("drew ")[1:])) > SGD["epochs"]
    assert cluster.metrics(calm["id"])[0]["val_samples"] == 9
    assert calm["warnings"] == []

    job_id = cluster.submit(spec(seconds=0.03) | on("ddp", 2))
    wait_until(lambda: cluster.job(job_id)["losses"], "an epoch")
    cluster.call("POST", f"/v1/jobs/{job_id}/pause")
    assert cluster.wait(job_id)["status"] == "paused"
    cluster.call("POST", f"/v1/jobs/{job_id}/resume", json=on("ddp", 3))
    moved = cluster.wait(job_id)
    assert moved["status"] == "succeeded"
    assert "loader processes" in cluster.logs(job_id)
    torch.testing.assert_close(
        weights_of(cluster, moved), weights_of(cluster, calm), rtol=0, atol=0
    )
    (row,) = predict(cluster, moved, [[5, 0, 0]])
    assert row["prediction"] == "high"


class HomeBody(Noisy):
    """It cannot be read in a fork."""

    def __init__(self):
        super().__init__(seconds=0.002)
        self.home = os.getpid()

    def __getitem__(self, index):
        assert os.getpid() == self.home
        return super().__getitem__(index)


class Sampling(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) * random.random())


def test_failed_loaders_are_given_up_and_draws_in_validation_repeat(cluster):
    spec = {"model": own(Sampling, out_features=2, in_features=3), "deterministic": True} | SGD
    spec |= {"epochs": 2, "micro_batch_size": 4}
    job = cluster.run(spec | {"dataset": own(HomeBody, Noisy) | {"validation": 0.5}})
    assert cluster.logs(job["id"]).count("A loader process failed") == 1
    spread = cluster.run(spec | {"dataset": own(Noisy) | {"validation": 0.5}} | on("ddp", 2))
    assert spread["losses"] == job["losses"]


class OwnGenerator(Noisy):
    generator = np.random.default_rng()

    def __getitem__(self, index):
        return self.generator.random(3), index % 3


def test_a_built_in_model_takes_a_custom_dataset_and_unseeded_draws_are_noticed(cluster):
    dataset = own(OwnGenerator, Noisy) | {"classes": 3}
    job = cluster.run({"dataset": dataset, "loss": {"class_weights": "balanced"}, "epochs": 1})
    assert [warning["code"] for warning in job["warnings"]] == ["not_repeatable"]
    assert job["best"]["metrics"].keys() == {"val_accuracy", "val_f1"}
    assert cluster.run(job["spec"])["spec"] == job["spec"]


class Ragged:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        ids = torch.arange(index, index + 2 + index % 4) % 7
        return ids, (ids + 1) % 7

    def collate_fn(self, rows):
        xs, ys = zip(*rows, strict=True)
        pad = nn.utils.rnn.pad_sequence
        return pad(xs, batch_first=True), pad(ys, batch_first=True, padding_value=-100)


def bigram():
    return nn.Embedding(7, 7)


def by_token(outputs, targets):
    return F.cross_entropy(outputs.transpose(1, 2), targets, reduction="none")


@pytest.mark.parametrize("loss", [{}, own(by_token)], ids=["built-in", "own"])
def test_a_loss_over_padded_sequences_counts_tokens_and_not_rows(cluster, loss):
    spec = {"model": own(bigram), "dataset": own(Ragged) | {"validation_args": {}}, "loss": loss}
    job = cluster.run(spec | SGD | on("ddp", 3) | {"micro_batch_size": 2})
    data = Ragged()
    torch.manual_seed(SGD["seed"])
    model = bigram()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01)

    def mean_loss(rows):
        inputs, targets = data.collate_fn([data[row] for row in rows])
        return F.cross_entropy(model(inputs).transpose(1, 2), targets)

    for epoch in range(1, SGD["epochs"] + 1):
        for rows in epoch_order(20, SGD["seed"], epoch).split(SGD["batch_size"]):
            optimizer.zero_grad()
            mean_loss(rows.tolist()).backward()
            optimizer.step()
    torch.testing.assert_close(weights_of(cluster, job), dict(model.state_dict()), **TOLERANCE)
    assert job["losses"][-1]["val_loss"] == pytest.approx(mean_loss(range(20)).item(), abs=1e-5)
    rows = predict(cluster, job, [[1, 2, 3], [4]])
    assert [np.shape(row["prediction"]) for row in rows] == [(3, 7), (1, 7)]


class Striped(nn.Module):
    """Its buffers are transposed and expanded, and it counts its rows in the first."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)
        self.register_buffer("seen", torch.zeros(3, 2).T)
        self.register_buffer("ones", torch.ones(1, 3).expand(2, 3), persistent=False)

    def forward(self, x):
        if self.training:
            self.seen += len(x) * torch.arange(6).view(2, 3)
        return self.layer(x) * self.ones[0] + (0 if self.training else self.seen[1] / 100)


def test_buffers_that_are_not_contiguous_reach_every_rank(cluster):
    spec = {"model": own(Striped), "dataset": CLASSES | {"validation": 0.5}, "deterministic": True}
    job = cluster.run(spec | SGD | on("ddp", 2) | {"micro_batch_size": 2, "epochs": 1})
    model = Striped().eval()
    model.load_state_dict(weights_of(cluster, job))
    inputs, targets = generate(DatasetSpec(**job["spec"]["dataset"]))
    _, rows = split_rows(targets, ResolvedSpec(**job["spec"]))
    wanted = F.cross_entropy(model(inputs[rows]), targets[rows]).item()
    assert job["best"]["val_loss"] == pytest.approx(wanted, abs=1e-5)


class TutorialNet(nn.Module):
    def __init__(self, in_channels, num_classes):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(in_channels, 4, 3), nn.Linear(4 * 26 * 26, num_classes)

    def forward(self, x):
        return self.fc(self.conv(x).relu().view(-1, 4 * 26 * 26))


def test_view_works_on_images_in_half_precision_and_init_from_brings_the_code_along(cluster):
    spec = {"dataset": {"name": "fashion_mnist", "augment": True}, "epochs": 1, "precision": "bf16"}
    job = cluster.run(spec | {"model": own(TutorialNet)})
    heir = cluster.run(spec | {"init_from": job["id"]})
    assert heir["spec"]["model"] == job["spec"]["model"]
    assert losses_of(heir) < losses_of(job)


def percentage_error(outputs, targets):
    assert targets.min() > 1000
    return (outputs[:, 0] / targets - 1).abs()


def test_a_custom_loss_sees_targets_in_their_own_units(cluster):
    dataset = {"id": upload(cluster, houses(50)), "target": "price"}
    job = cluster.run({"dataset": dataset, "loss": own(percentage_error), "epochs": 1})
    assert job["spec"]["dataset"]["scale_target"] is False
    assert job["best"]["metrics"]["val_rmse"] > 1000


PROJECT = {
    "models/__init__.py": b"",
    "models/net.py": b"from torch import nn\nfrom . import sizes\n"
    b"def make(): return nn.Linear(sizes.WIDTH, 3)\n",
    "models/sizes.py": b"WIDTH = int(open('width.txt').read())\n",
    "width.txt": b"6",
}


def tarred(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


@pytest.mark.parametrize(("pack", "wrapper"), [(zipped, ""), (tarred, "project-main/")])
def test_a_bundle_imports_its_own_modules_and_reads_its_own_files(cluster, pack, wrapper):
    archive = pack({wrapper + name: content for name, content in PROJECT.items()})
    bundle = cluster.call("POST", "/v1/files", files={"file": ("project", archive)}).json()["id"]
    model = {"bundle": bundle, "class": "models.net:make"}
    job = cluster.run({"model": model, "dataset": CLASSES} | SGD | on("ddp", 2))
    assert_matches_plain_loop(cluster, job, build=lambda _: nn.Linear(6, 3))
    assert len(predict(cluster, job, [[0] * 6])[0]["probabilities"]) == 3
    cluster.call("DELETE", f"/v1/files/{bundle}")
    reply = cluster.http.post(f"/v1/jobs/{job['id']}/predict", json={"inputs": [[0] * 6]})
    assert reply.json()["code"] == "input_deleted"
