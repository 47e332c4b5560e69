"""What every task promises under every strategy. A new one is held to it by being declared.

The plain loop here takes whole batches through the task's own loss, so it shows that nothing is
lost in cutting them and dealing them out. test_same_result.py holds the losses to torch's.
"""

import io
import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch

from tests.support.clicks import clicks, items_in, recommend
from tests.support.cluster import on
from tests.support.hub import repository
from tests.support.in_process import ingest, request_for
from tests.support.language import as_lines, orders, plain_answer, preferences, write_language_model
from tests.support.plain_loop import TOLERANCE, losses_of, weights_of
from tests.support.tagged import as_jsonl, tagged
from tests.support.uploads import predict, to_csv, upload
from trainport import catalogue, kinds
from trainport.defaults.built_in import BUILT_IN
from trainport.manifest import DataKind
from trainport.resources import Placement
from trainport.spec import ResolvedSpec
from trainport_worker.data import SOURCES, load_data
from trainport_worker.models import MODELS, initial_model
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.seeds import epoch_order
from trainport_worker.strategies import STRATEGIES
from trainport_worker.tasks import TASKS

MLP = {"name": "mlp", "hidden": [16]}
# SGD, because Adam would hide a wrongly scaled gradient. The last batch is short.
TRAINING = {
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "max_grad_norm": 1,
    "batch_size": 14,
    "micro_batch_size": 3,
    "schedule": "constant",
    "precision": "fp32",
    "epochs": 4,
    "seed": 1,
}
CASES = [
    (task, strategy)
    for task, kind in kinds.TASKS.items()
    for strategy in kinds.STRATEGIES
    if not (kind.is_language and kinds.STRATEGIES[strategy].cuts_rows)
]
every_case = pytest.mark.parametrize(("task", "strategy"), CASES)


def arrays(target):
    """Numbers are far from the standard scale, which a task has to undo in its predictions."""
    content, x = io.BytesIO(), np.random.default_rng(0).normal(size=(57, 6)).astype(np.float32)
    np.savez(content, x=x, y=x[:, :3].argmax(1) if target == "class" else 1000 + 20 * x[:, 0])
    return content.getvalue()


@pytest.fixture(scope="module")
def jobs(cluster, tmp_path_factory):
    """For each kind of target: a job that has it, its upload, and the root of its model."""

    @cache
    def job_for(target):
        root = tmp_path_factory.mktemp(target)
        if target in ("class", "number"):
            content = arrays(target)
            job = {"dataset": {"id": upload(cluster, content), "validation": 0.2}, "model": MLP}
            return job, ingest(content, root), None
        if target == "labels":
            content = as_jsonl(tagged(57))
            dataset = {"id": upload(cluster, content), "target": "tags", "validation": 0.2}
            return {"dataset": dataset, "model": MLP}, ingest(content, root), None
        if target == "item":
            content, columns = to_csv(clicks(57)), {"user": "who", "item": "what"}
            job = {
                "dataset": {"id": upload(cluster, content), "validation": 0.2} | columns,
                "model": {"name": "item_autoencoder", "factors": 8},
                "loss": {"negatives": 20},
            }
            return job, ingest(content, root), None
        content = as_lines(orders(57) if target == "text" else preferences(57))
        write_language_model(root / "tests" / target)
        shutil.copytree(root / "tests" / target, repository(cluster, target))
        job = {
            "dataset": {"id": upload(cluster, content), "validation": 0.2},
            "model": {"name": "huggingface", "repo": f"tests/{target}", "lora": {"rank": 2}},
        }
        return job, ingest(content, root), root

    return lambda task: job_for(kinds.TASKS[task].target)


def spec_for(job, task, strategy):
    devices = 3 if kinds.STRATEGIES[strategy].many_devices else 1
    return job | TRAINING | {"task": task} | on(strategy, devices)


class PlainLoop:
    def __init__(self, spec, folder, stored, data_root):
        self.spec = ResolvedSpec(**spec)
        context = Context(request_for(self.spec, folder, stored, data_root), Hardware(), print)
        self.data = load_data(context)
        self.task = TASKS[self.data.task](self.data, context)
        self.model = initial_model(self.task.metadata, context)
        if self.data.task == "ranking":
            self.task.inspect(self.model)
        self.task.prepare(self.summarize)

    @torch.no_grad()
    def summarize(self, subset):
        inputs, targets = self.task.load(subset.dataset, subset.indices, training=False)
        return self.task.summarize(self.model.as_called().eval()(*inputs), targets)

    def train(self):
        """Each epoch's loss."""
        spec, subset, trained = self.spec, self.data.train, self.model.trained_parameters().values()
        options = spec.optimizer.model_dump(exclude={"name"})
        groups = [
            {"params": weights, "weight_decay": options["weight_decay"] * self.model.decays(name)}
            for name, weights in self.model.trained_parameters().items()
        ]
        optimizer = torch.optim.SGD(groups, **options)
        for epoch in range(1, spec.epochs + 1):
            total = weights = 0
            for places in epoch_order(len(subset), spec.seed, epoch).split(spec.batch_size):
                optimizer.zero_grad()
                loss, weight = self.loss(subset, subset.indices[places])
                subset.dataset.step += 1
                (loss / weight).backward()
                torch.nn.utils.clip_grad_norm_(trained, spec.max_grad_norm)
                optimizer.step()
                total, weights = total + loss.item(), weights + weight
            yield total / weights

    def loss(self, subset, indices):
        inputs, targets = self.task.load(subset.dataset, indices, training=False)
        loss = self.task.loss_sum(self.model.as_called()(*inputs), targets)
        return loss, self.task.weight(subset.dataset, indices) or self.task.loaded_weight(
            targets
        ).item()


@every_case
def test_it_trains_validates_and_predicts_as_a_plain_loop_does(
    cluster, jobs, task, strategy, tmp_path
):
    asked, *files = jobs(task)
    job = cluster.run(spec_for(asked, task, strategy))
    assert Placement(**job["placement"]).strategy_in_spec == strategy
    plain = PlainLoop(job["spec"], tmp_path, *files)
    torch.testing.assert_close(losses_of(job), list(plain.train()), **TOLERANCE)
    torch.testing.assert_close(
        weights_of(cluster, job), dict(plain.model.saved_state()), **TOLERANCE
    )
    assert losses_of(job)[-1] < losses_of(job)[0]

    validation, last = plain.data.validation, cluster.metrics(job["id"])[-1]
    loss, weight = plain.loss(validation, validation.indices)
    assert last["val_loss"] == pytest.approx(loss.item() / weight, abs=1e-5)
    summaries = plain.summarize(validation)
    assert last["metrics"] == pytest.approx(plain.task.metrics(summaries), rel=1e-4, abs=1e-4)
    assert list(last["metrics"]) == list(kinds.TASKS[task].metrics)

    plain.model.load_saved_state(weights_of(cluster, job, "model.safetensors"))
    if kinds.TASKS[task].is_language:
        chat = orders(1)[0]["messages"][:-1]
        (row,) = predict(cluster, job, [{"messages": chat}], max_tokens=5)
        assert row["prediction"] == plain_answer(
            plain.model.module, plain.model.repository, chat, 5
        )
    elif task == "ranking":
        history, strengths = plain.data.train.dataset.whole.rows(torch.tensor([1]))
        scores = plain.model.module(history, strengths)[0, 1:]
        (answer,) = recommend(cluster, job, users=[0], exclude_seen=False)
        assert items_in(answer) == [plain.data.inputs.items[n] for n in scores.topk(10).indices]
    else:
        inputs, _ = plain.task.load(validation.dataset, validation.indices, training=False)
        outputs = plain.model.as_called()(*inputs).detach()
        wanted = plain.task.predictions(outputs, plain.task.metadata)
        rows = inputs[0].tolist()
        if kinds.TASKS[task].target == "labels":
            rows = [tagged(57)[row] for row in validation.indices]
        for row, own in zip(predict(cluster, job, rows), wanted, strict=True):
            if kinds.TASKS[task].target == "number":
                assert row["prediction"] == pytest.approx(own["prediction"], rel=1e-5)
                assert 900 < np.mean(row["prediction"]) < 1100
            else:
                assert row["prediction"] == own["prediction"]
                assert row["probabilities"] == pytest.approx(own["probabilities"], abs=1e-5)
    assert json.loads(cluster.artifact(job["id"], "model.json"))["task"] == task


@every_case
def test_it_resumes_on_other_devices_as_if_untouched(cluster, jobs, task, strategy):
    is_exact = "deterministic" not in kinds.STRATEGIES[strategy].refuses
    spec = spec_for(jobs(task)[0], task, strategy) | {
        "deterministic": is_exact,
        "validate_every_steps": 6,
    }
    calm = cluster.run(spec)
    # In the middle of an epoch, at a step after which the calm run validates too.
    job_id = cluster.run(spec | {"max_steps": 6})["id"]
    # Between a strategy that shards and one that does not, the last bits may differ.
    other = on(strategy if kinds.STRATEGIES[strategy].shards else "ddp", 2)
    changes = {"max_steps": 99} | (on("single", 1) if strategy == "ddp" else other)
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
    assert {name.partition(":")[0] for name in MODELS} == catalogue.MODELS.keys()
    assert SOURCES.keys() == {*BUILT_IN, "custom", "chats", "interactions", *DataKind.__args__}
