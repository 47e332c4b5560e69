"""Finds the objective that fits what a model returns and what its dataset has for targets."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainport.defaults.loss import LOSSES
from trainport.metadata import ModelMetadata
from trainport.metrics import validation_metrics
from trainport.refusal import suggest
from trainport_worker.data.context import Context
from trainport_worker.data.custom.rows import tensors_of
from trainport_worker.data.source import Task
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.tasks.objectives import Objective, build_objective, scorer_for

_IGNORED_CLASS = -100
_ELEMENT_LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
    "binary_cross_entropy": F.binary_cross_entropy_with_logits,
}


class RowLosses(Objective):
    """A loss that gives one value for each row. It has metrics only if it is given a `scorer`."""

    def __init__(
        self, losses: Callable[[Any, Any], Any], scorer: Objective | None, device: torch.device
    ) -> None:
        super().__init__(device)
        self.has_metrics = scorer is not None
        self._losses = losses
        self._scorer = scorer

    def loss_sum(self, outputs: Any, targets: Any) -> Tensor:
        losses, rows = self._losses(outputs, targets), len(tensors_of(targets)[0])
        if not isinstance(losses, Tensor) or losses.shape not in ((rows,), (rows, 1)):
            found = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else losses
            raise JobFailure(
                "invalid_model",
                f"The loss returned {found!s:.50}, where {(rows,)} was wanted: one value for each "
                "row, so that pieces of any size add up. Use reduction='none', take the mean over "
                "the other axes, and give outputs and targets one shape.",
            )
        return losses.sum()

    def summarize(self, outputs: Tensor) -> Tensor:
        assert self._scorer is not None
        return self._scorer.summarize(outputs)

    def metrics(self, summaries: Tensor, targets: Tensor) -> dict[str, float]:
        assert self._scorer is not None
        return self._scorer.metrics(summaries, targets)


def fit_objective(outputs: Any, targets: Any, task: Task, context: Context) -> Objective:
    """It also completes the card, which could not know what the model returns."""
    loss, metadata, device = context.spec.loss, task.metadata, context.hardware.device
    is_usual = _settle_outputs(outputs, targets, metadata, any_width=loss.name == "custom")
    metadata.raw_outputs = not is_usual
    name = loss.name or LOSSES[metadata.task][0]
    objective: Objective
    if name == "custom":
        scorer = scorer_for(metadata, device) if is_usual else None
        objective = RowLosses(_own_loss(context), scorer, device)
    elif is_usual:
        objective = build_objective(loss, task, context.hardware)
    elif not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
        part, value = ("targets", targets) if isinstance(outputs, Tensor) else ("outputs", outputs)
        message = f"The {part} are a {type(value).__name__}, and {name} takes one tensor."
        raise JobFailure("invalid_model", f"{message} Give one, or use a custom loss.")
    elif name == "cross_entropy" and _class_axis(outputs, targets):
        objective = RowLosses(_over_places(loss.label_smoothing or 0.0), None, device)
    elif name != "cross_entropy" and outputs.shape == targets.shape and targets[0].numel() > 1:
        objective = RowLosses(_over_elements(_ELEMENT_LOSSES[name]), None, device)
    else:
        raise _misfit(name, outputs, targets, metadata)
    _check_watched_metric(objective, metadata, context)
    return objective


def _settle_outputs(
    outputs: Any, targets: Any, metadata: ModelMetadata, *, any_width: bool
) -> bool:
    """Whether each row has one target, and scores for the classes or else one number."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return False
    if outputs.dim() > 2 or targets[0].numel() != 1:
        return False
    width = outputs[0].numel()
    if metadata.task == "regression":
        return width == 1
    if metadata.classes is None and (width > 1 or any_width):
        metadata.classes, metadata.outputs = list(range(max(2, width))), width
    elif any_width and (width, len(metadata.classes or ())) == (1, 2):
        metadata.outputs = 1
    return metadata.classes is not None and width == metadata.outputs


def _own_loss(context: Context) -> Callable[[Any, Any], Any]:
    workspace, part = context.workspace, context.spec.loss
    found = workspace.find("loss", part, _could_be_a_loss)
    if inspect.isfunction(found) and _takes_outputs_and_targets(found, part.args or {}):
        return lambda outputs, targets: found(outputs, targets, **part.args or {})
    loss: Callable[[Any, Any], Any] = workspace.call("loss", found, part.args)
    if isinstance(loss, nn.Module):
        if any(weights.requires_grad for weights in loss.parameters()):
            message = "The loss has parameters, and only the model's are trained. Move them there."
            raise JobFailure("invalid_model", message)
        loss.to(context.hardware.device)
    return loss


def _could_be_a_loss(kind: type) -> bool:
    call = kind.forward if issubclass(kind, nn.Module) else vars(kind).get("__call__")
    return kind.__name__.endswith("Loss") or bool(
        call and len(inspect.signature(call).parameters) == 3
    )


def _takes_outputs_and_targets(function: Callable[..., Any], args: dict[str, Any]) -> bool:
    """Otherwise it makes the loss, as a class would."""
    parameters = inspect.signature(function).parameters.values()
    return sum(each.default is each.empty and each.name not in args for each in parameters) >= 2


def _class_axis(outputs: Tensor, targets: Tensor) -> int:
    """For a target at each place of a sequence or an image; 0 if the shapes do not fit."""
    if targets.dim() < 2 or targets.is_floating_point():
        return 0
    if outputs.shape[:1] + outputs.shape[2:] == targets.shape:
        # Where both fit, images have their classes first and sequences last.
        return -1 if outputs.dim() == 3 and outputs.shape[:-1] == targets.shape else 1
    return -1 if outputs.shape[:-1] == targets.shape else 0


def _over_places(smoothing: float) -> Callable[[Tensor, Tensor], Tensor]:
    def losses(outputs: Tensor, targets: Tensor) -> Tensor:
        scores = outputs.movedim(_class_axis(outputs, targets), 1)
        each = F.cross_entropy(scores, targets.long(), reduction="none", label_smoothing=smoothing)
        counted = (targets != _IGNORED_CLASS).flatten(1).sum(1)
        return each.flatten(1).sum(1) / counted.clamp(min=1)

    return losses


def _over_elements(loss: Callable[..., Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda outputs, targets: (
        loss(outputs, targets.float(), reduction="none").flatten(1).mean(1)
    )


def _misfit(name: str, outputs: Tensor, targets: Tensor, metadata: ModelMetadata) -> JobFailure:
    wanted, advice = str(tuple(targets.shape)), "One value for each target."
    if name == "cross_entropy":
        count = len(metadata.classes) if metadata.classes else "classes"
        sizes = targets.shape if targets[0].numel() > 1 else targets.shape[:1]
        wanted = f"({', '.join(map(str, [*sizes, count]))})"
        advice = "One score for each class; for a single logit, use binary_cross_entropy."
    return JobFailure(
        "invalid_model",
        f"The model returned the shape {tuple(outputs.shape)}, where {name} wanted {wanted}. "
        f"{advice}",
    )


def _check_watched_metric(objective: Objective, metadata: ModelMetadata, context: Context) -> None:
    stopping = context.spec.early_stopping
    measured = ["loss", "val_loss"]
    if objective.has_metrics:
        measured += validation_metrics(len(metadata.classes) if metadata.classes else None)
    if stopping and stopping.metric not in measured:
        message = f"This job does not measure {stopping.metric}, its early_stopping.metric."
        raise JobFailure("invalid_model", f"{message} {suggest('', measured)}")
