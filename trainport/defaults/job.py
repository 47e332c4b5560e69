"""Completes a job's spec, and checks the rules that span several of its fields."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from trainport.catalogue import MODELS
from trainport.defaults.built_in import resolve_built_in
from trainport.defaults.custom import resolve_custom_dataset
from trainport.defaults.lineage import check_lineage, inherit
from trainport.defaults.loss import resolve_loss, task_implied_by
from trainport.defaults.model import check_size, fit_image_size, resolve_model
from trainport.defaults.parallel import merged, resolve_parallel
from trainport.defaults.parts import Data, given, refuse_other_options
from trainport.defaults.script import revise_script
from trainport.defaults.uploads import resolve_upload
from trainport.kinds import TASKS, TaskName, default_task, validation_metrics
from trainport.manifest import Manifest
from trainport.refusal import Refusal, suggest
from trainport.resources import JobWarning, ModelInfo
from trainport.script_spec import AnyResolved, ResolvedScriptJob
from trainport.spec import (
    JobSpec,
    OptimizerSpec,
    ResolvedSpec,
    ResumeRequest,
    ScheduleSpec,
)

DETERMINISTIC_MICRO_BATCHES = 8

_TORCH_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 0.001, "momentum": 0.0, "weight_decay": 0.0},
    "adam": {"lr": 0.001, "weight_decay": 0.0},
    "adamw": {"lr": 0.001, "weight_decay": 0.01},
}


def resolve(
    spec: JobSpec,
    *,
    drawn_seed: int,
    manifests: Mapping[str, Manifest] | None = None,
    parent: ResolvedSpec | None = None,
    warn: Callable[[JobWarning], object] = lambda _: None,
) -> ResolvedSpec:
    """Fill in every default that does not depend on the hardware, or raise `Refusal`.

    `manifests` has each upload that the spec names, by id, and `parent` is the spec of `init_from`.
    """
    if parent:
        spec = inherit(spec, parent)
    if spec.dataset.id:
        data = resolve_upload(spec, manifests or {})
    elif spec.dataset.name == "custom":
        data = resolve_custom_dataset(spec.dataset)
    else:
        data = resolve_built_in(spec.dataset)
    task = _task(spec, data)
    model = resolve_model(spec.model, data, inherits_weights=parent is not None)
    info, dataset = MODELS[model.name], fit_image_size(data, model)
    check_size(model, data, dataset)
    epochs = spec.epochs or info.defaults["epochs"]
    batch_size = spec.batch_size or info.defaults["batch_size"]
    _check_early_stopping(spec, task, data)
    is_strict = spec.deterministic or "precision" in spec.model_fields_set
    filled = {
        "dataset": dataset,
        "model": model,
        "task": task,
        "loss": resolve_loss(spec.loss, task, data.classes).model_dump(),
        "optimizer": _optimizer(spec.optimizer, info),
        "schedule": _schedule(spec.schedule, epochs),
        "parallel": resolve_parallel(spec.parallel, spec),
        "epochs": epochs,
        "batch_size": batch_size,
        "micro_batch_size": _micro_batch_size(spec, batch_size),
        "precision": spec.precision if is_strict else "tf32",
        "seed": drawn_seed if spec.seed is None else spec.seed,
    }
    resolved = ResolvedSpec.model_validate(dict(spec) | filled)
    if parent:
        check_lineage(resolved, parent)
    for warning in data.warnings:
        warn(warning)
    return resolved


def revise(spec: AnyResolved, changes: ResumeRequest) -> AnyResolved:
    """The spec with which a job resumes, or `Refusal`."""
    if isinstance(spec, ResolvedScriptJob):
        return revise_script(spec, changes)
    if changes.epochs is not None and changes.epochs < spec.epochs:
        raise Refusal("epochs", f"This is the new total, so give at least {spec.epochs}.")
    revised = {"epochs": changes.epochs, "micro_batch_size": changes.micro_batch_size}
    spec = spec.model_copy(update={name: value for name, value in revised.items() if value})
    if changes.micro_batch_size:
        _micro_batch_size(spec, spec.batch_size)
    if changes.parallel is None:
        return spec
    parallel = resolve_parallel(merged(spec.parallel, changes.parallel), spec)
    return spec.model_copy(update={"parallel": parallel})


def _task(spec: JobSpec, data: Data) -> TaskName | None:
    implied = task_implied_by(spec.loss)
    if data.target is None:
        return spec.task or implied
    usual = default_task(data.target)
    if spec.task and TASKS[spec.task].target != data.target:
        raise Refusal("task", f"This dataset is for {usual}. Remove `task`.")
    return spec.task or (implied if implied and TASKS[implied].target == data.target else usual)


def _optimizer(optimizer: OptimizerSpec, model: ModelInfo) -> dict[str, Any]:
    base: dict[str, Any] = model.defaults["optimizer"]
    if optimizer.name:
        base = {"name": optimizer.name} | _TORCH_OPTIMIZERS[optimizer.name]
    refuse_other_options("optimizer", optimizer, base, base["name"])
    return base | given(optimizer)


def _schedule(schedule: ScheduleSpec, epochs: int) -> dict[str, Any]:
    options = {"step_epochs": math.ceil(epochs / 3), "gamma": 0.1}
    if schedule.name != "step":
        options = {}
    refuse_other_options("schedule", schedule, ["name", "warmup_steps", *options], schedule.name)
    return options | given(schedule)


def _micro_batch_size(spec: JobSpec, batch_size: int) -> int | None:
    if spec.micro_batch_size is None and spec.deterministic:
        return min(batch_size, max(2, math.ceil(batch_size / DETERMINISTIC_MICRO_BATCHES)))
    if spec.micro_batch_size and spec.micro_batch_size > batch_size:
        raise Refusal("micro_batch_size", f"It is part of a batch, so give at most {batch_size}.")
    return spec.micro_batch_size


def _check_early_stopping(spec: JobSpec, task: TaskName | None, data: Data) -> None:
    if spec.early_stopping is None or spec.early_stopping.metric == "loss":
        return
    metric = spec.early_stopping.metric
    if not data.spec.validation:
        raise Refusal(
            "early_stopping.metric",
            f"{metric} needs validation rows. Set dataset.validation to a fraction such as 0.1, "
            "or watch `loss`.",
        )
    if data.kind == "custom" or task is None:
        return  # The check of the code finds out what is measured.
    measured = [*validation_metrics(task, len(data.classes or ())), "val_loss"]
    if metric not in measured:
        raise Refusal(
            "early_stopping.metric", f"This job does not measure {metric}. {suggest('', measured)}"
        )
