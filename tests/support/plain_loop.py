"""The loop that anyone would write, in one process, to hold the service's results to."""

import safetensors.torch
import torch
from torch import nn

from trainport.spec import DatasetSpec
from trainport_worker.data.synthetic import generate
from trainport_worker.runtime.seeds import epoch_order

TOLERANCE = {"rtol": 0, "atol": 1e-5}


def weights_of(cluster, job, name="last.safetensors"):
    return safetensors.torch.load(cluster.artifact(job["id"], name))


def plain_model(spec):
    features = spec["dataset"]["features"]
    outputs = spec["dataset"]["classes"] if spec["loss"]["name"] == "cross_entropy" else 1
    if spec["model"]["name"] == "linear":
        return nn.Linear(features, outputs)
    (width,) = spec["model"]["hidden"]
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(features, width),
        *([nn.BatchNorm1d(width)] if spec["model"]["batch_norm"] else []),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )


def plain_loss(loss):
    if loss["name"] == "cross_entropy":
        weights = loss.get("class_weights")
        return nn.CrossEntropyLoss(
            weights and torch.tensor(weights), label_smoothing=loss["label_smoothing"]
        )
    criterion = {
        "mse": nn.MSELoss,
        "l1": nn.L1Loss,
        "huber": nn.HuberLoss,
        "binary_cross_entropy": nn.BCEWithLogitsLoss,
    }[loss["name"]]()
    return lambda outputs, targets: criterion(outputs.squeeze(1), targets.float())


def train_plainly(spec, build=plain_model, data=None, schedule=None):
    """Each epoch's loss and the final weights, for a job's resolved spec."""
    inputs, targets = data or generate(DatasetSpec(**spec["dataset"]))
    torch.manual_seed(spec["seed"])
    model = build(spec)
    options = dict(spec["optimizer"])
    optimizers = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    optimizer = optimizers[options.pop("name")](model.parameters(), **options)
    scheduler = schedule and schedule(optimizer)
    criterion = plain_loss(spec["loss"])
    class_weights = spec["loss"].get("class_weights")
    row_weights = torch.tensor(class_weights)[targets] if class_weights else torch.ones(len(inputs))
    losses = []
    for epoch in range(1, spec["epochs"] + 1):
        total = 0.0
        for batch in epoch_order(len(inputs), spec["seed"], epoch).split(spec["batch_size"]):
            optimizer.zero_grad()
            loss = criterion(model(inputs[batch]), targets[batch])
            loss.backward()
            if spec["max_grad_norm"]:
                nn.utils.clip_grad_norm_(model.parameters(), spec["max_grad_norm"])
            optimizer.step()
            if scheduler:
                scheduler.step()
            total += loss.item() * row_weights[batch].sum().item()
        losses.append(total / row_weights.sum().item())
    return losses, model.state_dict()


def losses_of(job):
    return [epoch["loss"] for epoch in job["losses"]]


def assert_matches_plain_loop(cluster, job, **options):
    losses, weights = train_plainly(job["spec"], **options)
    torch.testing.assert_close(losses_of(job), losses, **TOLERANCE)
    torch.testing.assert_close(weights_of(cluster, job), dict(weights), **TOLERANCE)


def assert_same_result(cluster, job, other):
    torch.testing.assert_close(losses_of(job), losses_of(other), **TOLERANCE)
    torch.testing.assert_close(weights_of(cluster, job), weights_of(cluster, other), **TOLERANCE)
