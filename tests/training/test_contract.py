"""What every task promises under every strategy. A new one is held to it by being declared.

The plain loop here takes whole batches through the task's own loss, so it shows that nothing is
lost in cutting them and dealing them out. test_same_result.py holds the losses to torch's.
"""

import json

import pytest
import torch

from tests.support.cluster import on
from tests.support.in_process import request_for
from tests.support.plain_loop import TOLERANCE, losses_of, weights_of
from tests.support.uploads import predict
from trainport import catalogue, kinds
from trainport.defaults.built_in import BUILT_IN
from trainport.manifest import DataKind
from trainport.spec import ResolvedSpec
from trainport_worker.data import SOURCES, load_data
from trainport_worker.models import MODELS, initial_model
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.seeds import epoch_order
from trainport_worker.strategies import STRATEGIES
from trainport_worker.tasks import TASKS

ROWS = {"name": "synthetic", "samples": 57, "features": 6, "validation": 0.2}
MLP = {"name": "mlp", "hidden": [16]}
# For each kind of target, a job that has it.
JOBS = {
    "class": {"dataset": ROWS | {"classes": 3}, "model": MLP},
    "number": {"dataset": ROWS, "model": MLP},
}
# SGD, because Adam would hide a wrongly scaled gradient. The last batch is short.
TRAINING = {
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "max_grad_norm": 1,
    "batch_size": 14,
    "micro_batch_size": 3,
    "epochs": 4,
    "seed": 1,
}
every_task = pytest.mark.parametrize("task", kinds.TASKS)
every_strategy = pytest.mark.parametrize("strategy", kinds.STRATEGIES)


def spec_for(task, strategy):
    devices = 3 if kinds.STRATEGIES[strategy].many_devices else 1
    return JOBS[kinds.TASKS[task].target] | TRAINING | {"task": task} | on(strategy, devices)


class PlainLoop:
    def __init__(self, spec, folder):
        self.spec = ResolvedSpec(**spec)
        context = Context(request_for(self.spec, folder), Hardware(), print)
        self.data = load_data(context)
        self.task = TASKS[self.data.task](self.data, context)
        self.model = initial_model(self.task.metadata, context)

    def train(self):
        """Each epoch's loss."""
        spec, subset, trained = self.spec, self.data.train, self.model.trained_parameters().values()
        options = spec.optimizer.model_dump(exclude={"name"})
        optimizer = torch.optim.SGD(trained, **options)
        for epoch in range(1, spec.epochs + 1):
            total = weights = 0
            for places in epoch_order(len(subset), spec.seed, epoch).split(spec.batch_size):
                optimizer.zero_grad()
                loss, weight = self.loss(subset, subset.indices[places])
                (loss / weight).backward()
                torch.nn.utils.clip_grad_norm_(trained, spec.max_grad_norm)
                optimizer.step()
                total, weights = total + loss.item(), weights + weight
            yield total / weights

    def loss(self, subset, indices):
        inputs, targets = self.task.load(subset.dataset, indices, training=False)
        loss = self.task.loss_sum(self.model.as_called()(*inputs), targets)
        return loss, self.task.weight(subset.dataset, indices)


@every_task
@every_strategy
def test_it_trains_validates_and_predicts_as_a_plain_loop_does(cluster, task, strategy, tmp_path):
    job = cluster.run(spec_for(task, strategy))
    assert job["placement"]["strategy"] == strategy
    plain = PlainLoop(job["spec"], tmp_path)
    torch.testing.assert_close(losses_of(job), list(plain.train()), **TOLERANCE)
    torch.testing.assert_close(
        weights_of(cluster, job), dict(plain.model.saved_state()), **TOLERANCE
    )
    assert losses_of(job)[-1] < losses_of(job)[0]

    validation, last = plain.data.validation, cluster.metrics(job["id"])[-1]
    loss, weight = plain.loss(validation, validation.indices)
    assert last["val_loss"] == pytest.approx(loss.item() / weight, abs=1e-5)
    inputs, targets = plain.task.load(validation.dataset, validation.indices, training=False)
    with torch.no_grad():
        summaries = plain.task.summarize(plain.model.as_called()(*inputs), targets)
    assert last["metrics"] == pytest.approx(plain.task.metrics(summaries), abs=1e-4)
    assert list(last["metrics"]) == list(kinds.TASKS[task].metrics)

    plain.model.load_saved_state(weights_of(cluster, job, "model.safetensors"))
    wanted = plain.task.predictions(plain.model.as_called()(*inputs).detach(), plain.task.metadata)
    for row, own in zip(predict(cluster, job, inputs[0].tolist()), wanted, strict=True):
        assert row["prediction"] == pytest.approx(own["prediction"], abs=1e-4)
    assert json.loads(cluster.artifact(job["id"], "model.json"))["task"] == task


@every_task
@every_strategy
def test_it_resumes_under_another_strategy_as_if_untouched(cluster, task, strategy):
    is_exact = "deterministic" not in kinds.STRATEGIES[strategy].refuses
    spec = spec_for(task, strategy) | {"deterministic": is_exact}
    calm = cluster.run(spec)
    job_id = cluster.run(spec | {"epochs": 2})["id"]
    changes = {"epochs": spec["epochs"]} | (on("single", 1) if strategy == "ddp" else on("ddp", 2))
    cluster.call("POST", f"/v1/jobs/{job_id}/resume", json=changes)
    moved = cluster.wait(job_id)
    tolerance = {"rtol": 0, "atol": 0} if is_exact else TOLERANCE
    torch.testing.assert_close(losses_of(moved), losses_of(calm), **tolerance)
    for name in ("last.safetensors", "model.safetensors"):
        torch.testing.assert_close(
            weights_of(cluster, moved, name), weights_of(cluster, calm, name), **tolerance
        )


def test_the_worker_has_a_class_for_exactly_what_is_declared():
    assert TASKS.keys() == kinds.TASKS.keys()
    assert STRATEGIES.keys() == kinds.STRATEGIES.keys()
    assert MODELS.keys() == catalogue.MODELS.keys()
    assert SOURCES.keys() == {*BUILT_IN, "custom", *DataKind.__args__}
