"""Completes a job's `loss`."""

from collections.abc import Sequence

from trainport.defaults.custom import resolve_code
from trainport.defaults.parts import CODE_OPTIONS, refuse_other_options
from trainport.kinds import TASKS, TaskName, default_task
from trainport.refusal import Refusal, suggest
from trainport.spec import LossSpec

_CROSS_ENTROPY_OPTIONS = ("name", "class_weights", "label_smoothing")
_USUAL_NEGATIVES = 16_384

Classes = Sequence[int | str] | None


def task_implied_by(loss: LossSpec) -> TaskName | None:
    if loss.class_weights is not None or loss.label_smoothing is not None:
        return default_task("class")
    return next((task for task, kind in TASKS.items() if loss.name in kind.losses), None)


def resolve_loss(loss: LossSpec, task: TaskName | None, classes: Classes) -> LossSpec:
    """For a custom dataset the task and the classes may be unknown until its code has run."""
    if task and TASKS[task].is_language:
        return _language_loss(loss, task)
    if task == "ranking":
        return _ranking_loss(loss)
    if loss.name == "custom":
        refuse_other_options("loss", loss, CODE_OPTIONS, "a custom loss")
        return resolve_code("loss", loss)
    if task is None:
        refuse_other_options("loss", loss, [], "a built-in loss")
        return loss
    name = loss.name or TASKS[task].losses[0]
    if name not in TASKS[task].losses:
        raise Refusal("loss.name", f"{name} is not for {task}. {suggest('', TASKS[task].losses)}")
    is_one_logit = name == "binary_cross_entropy" and TASKS[task].target == "class"
    if is_one_logit and classes and len(classes) != 2:
        raise Refusal(
            "loss.name",
            f"{name} is for 2 classes, and there are {len(classes)}. Use cross_entropy.",
        )
    if name != "cross_entropy":
        refuse_other_options("loss", loss, ["name"], name)
        return LossSpec(name=name)
    refuse_other_options("loss", loss, _CROSS_ENTROPY_OPTIONS, name)
    if classes:
        _check_class_weights(loss, [str(label) for label in classes])
    return loss.model_copy(update={"name": name, "label_smoothing": loss.label_smoothing or 0.0})


def _language_loss(loss: LossSpec, task: TaskName) -> LossSpec:
    name = TASKS[task].losses[0]
    if loss.name not in (None, name):
        raise Refusal("loss.name", f"{loss.name} is not for {task}. Use {name}.")
    options = {"beta": loss.beta or 0.1} if name == "dpo" else {}
    refuse_other_options("loss", loss, ["name", *options], task)
    return LossSpec.model_validate({"name": name} | options)


def _ranking_loss(loss: LossSpec) -> LossSpec:
    if loss.name not in (None, "softmax"):
        raise Refusal("loss.name", f"{loss.name} is not for ranking. Use softmax.")
    refuse_other_options("loss", loss, ["name", "negatives"], "ranking")
    return LossSpec(name="softmax", negatives=loss.negatives or _USUAL_NEGATIVES)


def _check_class_weights(loss: LossSpec, labels: list[str]) -> None:
    weights = loss.class_weights
    if isinstance(weights, list) and len(weights) != len(labels):
        raise Refusal(
            "loss.class_weights",
            f"There are {len(labels)} classes and {len(weights)} weights. Give one for each.",
        )
    if isinstance(weights, dict):
        for label in weights.keys() - labels:
            advice = suggest(label, labels)
            raise Refusal("loss.class_weights", f"There is no class {label!r}. {advice}")
