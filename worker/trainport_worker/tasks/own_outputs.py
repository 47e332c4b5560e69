"""Users' own outputs and losses: sequences, images, vectors, or anything that their loss takes."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from trainport.kinds import TASKS
from trainport.metadata import ModelMetadata
from trainport.reports import Findings
from trainport_worker.data.dataset import Batch, Dataset, Subset
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.tasks import regression
from trainport_worker.tasks.findings import worst_rows
from trainport_worker.tasks.task import Task

Losses = Callable[[Any, Any], Any]

_IGNORED_CLASS = -100
_ELEMENT_LOSSES = regression.LOSSES | {"binary_cross_entropy": F.binary_cross_entropy_with_logits}


class OwnOutputs(Task):
    """A loss with one value for each row. It stands in for the task that the spec names."""

    def __init__(self, named: Task, losses: Losses) -> None:
        self.metadata, self.loss_name = named.metadata, named.loss_name
        self._named = named
        self._losses = losses

    def load(self, dataset: Dataset, indices: Tensor, *, training: bool) -> Batch:
        return self._named.load(dataset, indices, training=training)

    def loss_sum(self, outputs: Any, targets: Any) -> Tensor:
        losses, rows = self._losses(outputs, targets), len(tree_leaves(targets)[0])
        if not isinstance(losses, Tensor) or losses.shape not in ((rows,), (rows, 1)):
            found = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else losses
            raise JobFailure(
                "invalid_model",
                f"The loss returned {found!s:.50}, where {(rows,)} was wanted: one value for each "
                "row, so that micro-batches of any size add up. Use reduction='none', take the "
                "mean over the other axes, and give outputs and targets one shape.",
            )
        return losses.sum()

    def summarize(self, outputs: Any, targets: Any) -> Tensor:
        if self.metadata.raw_outputs:
            losses: Tensor = self._losses(outputs, targets)
            return losses.reshape(-1, 1).float()
        return self._named.summarize(outputs, targets)

    def metrics(self, summaries: Tensor) -> dict[str, float]:
        return {} if self.metadata.raw_outputs else self._named.metrics(summaries)

    def fit_baseline(self, train: Subset) -> None:
        if not self.metadata.raw_outputs:
            self._named.fit_baseline(train)

    def findings(self, validation: Subset, summaries: Tensor) -> Findings:
        if self.metadata.raw_outputs:
            return Findings(worst=[row for _, row in worst_rows(validation, summaries[:, 0])])
        return self._named.findings(validation, summaries)

    @staticmethod
    def predictions(outputs: Any, metadata: ModelMetadata) -> Iterator[dict[str, Any]]:
        """Each row's part of every tensor. A tensor that is not by row is left out, as null."""
        rows = len(next(leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)))

        def part_of(row: int, leaf: Any) -> Any:
            is_by_row = isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,)
            return leaf[row].tolist() if is_by_row else None

        return ({"prediction": tree_map(partial(part_of, row), outputs)} for row in range(rows))


class OwnTokens(OwnOutputs):
    """A loss with one value for each token or pixel. Those count, and not the rows."""

    def __init__(self, named: Task, losses: Losses, sample: Tensor) -> None:
        def by_row(outputs: Any, targets: Tensor) -> Tensor:
            scored = torch.where(targets == _IGNORED_CLASS, 0, losses(outputs, targets))
            return scored.flatten(1).sum(1)

        super().__init__(named, by_row)
        self.usual_row_weight = sample[0].numel()

    def weight(self, dataset: Dataset, indices: Tensor) -> None:
        return None

    def loaded_weight(self, targets: Tensor) -> Tensor:
        return (targets != _IGNORED_CLASS).sum()


def fit_task(named: Task, outputs: Any, targets: Any, context: Context) -> Task:
    """The task for what a user's model returns. It completes the metadata, which could not know."""
    name, are_tensors = named.loss_name, isinstance(outputs, Tensor) and isinstance(targets, Tensor)
    is_flat = are_tensors and outputs.dim() <= 2 and targets[0].numel() == 1
    if TASKS[named.metadata.task].target == "labels":
        is_flat = are_tensors and outputs.dim() == 2 and outputs.shape == targets.shape
    named.metadata.raw_outputs = not (is_flat and named.adopt_outputs(outputs[0].numel()))
    if name == "custom":
        losses = _own_loss(context)
        is_by_token = named.metadata.raw_outputs and _has_tokens(targets)
        if is_by_token and getattr(losses(outputs, targets), "shape", None) == targets.shape:
            return OwnTokens(named, losses, targets)
        return OwnOutputs(named, losses)
    if not named.metadata.raw_outputs:
        return named
    if not are_tensors:
        part, value = ("targets", targets) if isinstance(outputs, Tensor) else ("outputs", outputs)
        message = f"The {part} are a {type(value).__name__}, and {name} takes one tensor."
        raise JobFailure("invalid_model", f"{message} Give one, or use a custom loss.")
    if name == "cross_entropy" and (axis := _class_axis(outputs, targets)):
        smoothing = context.spec.loss.label_smoothing or 0.0
        return OwnTokens(named, partial(_by_token, axis, smoothing), targets)
    if name in _ELEMENT_LOSSES and outputs.shape == targets.shape and targets[0].numel() > 1:
        return OwnOutputs(named, partial(_by_row, _ELEMENT_LOSSES[name]))
    raise _misfit(name, outputs, targets, named.metadata)


def _own_loss(context: Context) -> Losses:
    workspace, part = context.workspace, context.spec.loss
    found = workspace.find("loss", part, _could_be_a_loss)
    if inspect.isfunction(found) and _takes_outputs_and_targets(found, part.args or {}):
        return lambda outputs, targets: found(outputs, targets, **part.args or {})
    loss: Losses = workspace.call("loss", found, part.args)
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


def _has_tokens(targets: Any) -> bool:
    return isinstance(targets, Tensor) and targets.dim() > 1 and not targets.is_floating_point()


def _class_axis(outputs: Tensor, targets: Tensor) -> int:
    """For a target at each place of a sequence or an image; 0 if the shapes do not fit."""
    if not _has_tokens(targets):
        return 0
    if outputs.shape[:1] + outputs.shape[2:] == targets.shape:
        # Where both fit, images have their classes first and sequences last.
        return -1 if outputs.dim() == 3 and outputs.shape[:-1] == targets.shape else 1
    return -1 if outputs.shape[:-1] == targets.shape else 0


def _by_token(axis: int, smoothing: float, outputs: Tensor, targets: Tensor) -> Tensor:
    scores = outputs.movedim(axis, 1)
    return F.cross_entropy(scores, targets.long(), reduction="none", label_smoothing=smoothing)


def _by_row(loss: Callable[..., Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
    return loss(outputs, targets.float(), reduction="none").flatten(1).mean(1)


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
