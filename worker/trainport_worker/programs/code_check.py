"""One small batch, forward and backward, so that a mistake in a user's code shows at once."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainport.resources import Check
from trainport_worker.data.context import Context
from trainport_worker.data.source import Task
from trainport_worker.programs.shape_watch import ShapeWatch
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.tasks.objectives import Objective
from trainport_worker.tasks.own_outputs import fit_objective
from trainport_worker.training.batch_norm import BatchNorms
from trainport_worker.training.wrappers import as_called

# Unlike the sizes of layers, so that no wrong shape fits by chance.
_ROWS = 5


def check_code(model: nn.Module, task: Task, context: Context) -> tuple[Objective, Check]:
    """Raises `JobFailure`, or gives the objective that fits. It leaves the weights as they were."""
    spec, workspace = context.spec, context.workspace
    rows = task.train.rows[: min(_ROWS, max(2, spec.micro_batch_size or spec.batch_size))]
    with workspace.blaming("dataset"):
        inputs, targets = _load_twice(task, rows, context)
    watch = ShapeWatch(len(rows), workspace.blame)
    with workspace.blaming("model", advice=lambda: watch.failure):
        context.seed_everything(spec.seed + 1)
        module = as_called(model.to(context.hardware.device), task.metadata, spec, context.hardware)
        # First without gradients, which also gives lazy layers their sizes.
        with torch.no_grad(), watch:
            outputs = module.eval()(*inputs)
        _check_rows(outputs, len(rows), watch)
        _check_state(model)
        objective = fit_objective(outputs, targets, task, context)
        objective.loss_sum(outputs, targets)
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        with BatchNorms(module.train()).allowing_single_rows(), watch:
            outputs = module(*inputs)
        _check_rows(outputs, len(rows), watch)
        _backward(objective.loss_sum(outputs, targets), model)
        for name, buffer in model.named_buffers():
            if name in buffers:
                buffer.detach().copy_(buffers[name])
    return objective, Check(
        parameters=sum(weights.numel() for weights in model.parameters()),
        trainable_parameters=sum(w.numel() for w in model.parameters() if w.requires_grad),
        input_shapes=[list(tensor.shape) for tensor in inputs],
        output_shapes=[list(tensor.shape) for tensor in _tensors(outputs)],
    )


def _load_twice(task: Task, rows: Tensor, context: Context) -> tuple[tuple[Tensor, ...], Any]:
    def load() -> tuple[tuple[Tensor, ...], Any]:
        context.seed_everything(context.spec.seed)
        return task.train.source.load(rows, training=True)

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
