"""One small batch, forward and backward, so that a mistake in a user's code shows at once."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainport.kinds import validation_metrics
from trainport.metadata import ModelMetadata
from trainport.refusal import suggest
from trainport.resources import Check, DryRun, JobWarning
from trainport_worker.data import load_data
from trainport_worker.data.dataset import Batch
from trainport_worker.data.source import Data
from trainport_worker.models import initial_model
from trainport_worker.models.model import Model
from trainport_worker.programs.shape_watch import ShapeWatch
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import JobRequest
from trainport_worker.runtime.precision import in_precision
from trainport_worker.tasks import TASKS
from trainport_worker.tasks.own_outputs import fit_task
from trainport_worker.tasks.task import Task
from trainport_worker.training.batch_norm import BatchNorms

# Unlike the sizes of layers, so that no wrong shape fits by chance.
_ROWS = 5


def dry_run(request: JobRequest) -> DryRun:
    """The check apart from any attempt, on a CPU."""
    warnings: list[JobWarning] = []

    def warn(code: str, message: str) -> None:
        warnings.append(JobWarning(code=code, message=message))

    context = Context(request, Hardware(), warn)
    data = load_data(context)
    if data.preview:  # A language model takes too long to fetch, and has no code to check.
        return DryRun(spec={}, warnings=warnings, preview=data.preview())
    task = TASKS[data.task](data, context)
    _, check = check_code(initial_model(task.metadata, context), task, data, context)
    return DryRun(spec={}, warnings=warnings, check=check)


def check_code(model: Model, task: Task, data: Data, context: Context) -> tuple[Task, Check]:
    """Raises `JobFailure`, or gives the task that fits. It leaves the weights as they were."""
    spec, workspace, device = context.spec, context.workspace, model.setting.device
    rows = data.train.indices[: min(_ROWS, max(2, spec.micro_batch_size or spec.batch_size))]
    with workspace.blaming("dataset"):
        inputs, targets = _load_twice(task, data, rows, context)
    watch, plain = ShapeWatch(len(rows), workspace.blame), model.module
    with workspace.blaming("model", advice=lambda: watch.failure):
        context.seed_everything(spec.seed + 1)
        module = in_precision(model.as_called().to(device), spec.precision, device)

        def run() -> Any:
            # A model that is yet to be sharded is on the CPU, and the task is on the device.
            outputs = module(*(tensor.to(device) for tensor in inputs))
            return tree_map_only(Tensor, lambda t: t.to(context.hardware.device), outputs)

        # First without gradients, which also gives lazy layers their sizes.
        with torch.no_grad(), watch:
            module.eval()
            outputs = run()
        _check_rows(outputs, len(rows), watch)
        _check_state(plain)
        task = fit_task(task, outputs, targets, context)
        _check_watched_metric(task.metadata, context)
        task.loss_sum(outputs, targets)
        buffers = {name: buffer.clone() for name, buffer in plain.named_buffers()}
        with BatchNorms(module.train()).allowing_single_rows(), watch:
            outputs = run()
        _check_rows(outputs, len(rows), watch)
        _backward(task.loss_sum(outputs, targets), plain)
        for name, buffer in plain.named_buffers():
            # Only what changed, since an expanded buffer cannot be written to.
            if name in buffers and not torch.equal(buffer, buffers[name]):
                buffer.detach().copy_(buffers[name])
    return task, Check(
        parameters=sum(weights.numel() for weights in plain.parameters()),
        trainable_parameters=sum(each.numel() for each in model.trained_parameters().values()),
        input_shapes=[list(tensor.shape) for tensor in inputs],
        output_shapes=[list(tensor.shape) for tensor in _tensors(outputs)],
    )


def _load_twice(task: Task, data: Data, rows: Tensor, context: Context) -> Batch:
    def load() -> Batch:
        context.seed_everything(context.spec.seed)
        return task.load(data.train.dataset, rows, training=True)

    batch = load()
    pairs = zip(_tensors(batch), _tensors(load()), strict=True)
    if not all(torch.equal(first.nan_to_num(), second.nan_to_num()) for first, second in pairs):
        context.warn(
            "not_repeatable",
            "The dataset gave other values when the same rows were read again, so the result will "
            "depend on the ranks and on interruptions. Draw from the global generators of torch, "
            "numpy.random or random, which are seeded for each row.",
        )
    return batch


def _check_rows(outputs: Any, rows: int, watch: ShapeWatch) -> None:
    tensors = _tensors(outputs)
    if not tensors:
        message = f"The model returned {outputs!r:.50}. End `forward` by returning its output."
        raise JobFailure("invalid_model", message)
    shape = tuple(tensors[0].shape)
    if shape[:1] != (rows,):
        cause = watch.reshape_to(shape[0]) if shape else ""
        raise JobFailure(
            "invalid_model",
            f"{cause}\nFor {rows} rows the model returned the shape {shape}, where "
            f"{(rows, *shape[1:])} was wanted. Keep the first axis for the rows, as "
            "`x.flatten(1)` does.".strip(),
        )


def _check_state(model: nn.Module) -> None:
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            raise JobFailure(
                "invalid_model",
                f"The model's state has {name!r}, which is not a tensor with a size, so it cannot "
                "go into a checkpoint. Use a buffer, and no lazy layer that is never called.",
            )


def _check_watched_metric(metadata: ModelMetadata, context: Context) -> None:
    stopping, measured = context.spec.early_stopping, ["loss", "val_loss"]
    if not metadata.raw_outputs:
        measured += validation_metrics(metadata.task, len(metadata.classes or ()))
    if stopping and stopping.metric not in measured:
        message = f"This job does not measure {stopping.metric}, its early_stopping.metric."
        raise JobFailure("invalid_model", f"{message} {suggest('', measured)}")


def _backward(loss: Tensor, model: nn.Module) -> None:
    if loss.requires_grad:
        loss.backward()
    gradients = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    model.zero_grad()
    if not gradients:
        raise JobFailure(
            "invalid_model",
            "No gradient reaches any of the model's parameters. Look for detach(), argmax() or "
            "no_grad(), and keep layers in an nn.ModuleList, not in a plain list.",
        )
    for name, gradient in gradients.items():
        if gradient.is_sparse:
            message = (
                f"{name} has a sparse gradient, which the optimizers refuse. Use sparse=False."
            )
            raise JobFailure("invalid_model", message)


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]
