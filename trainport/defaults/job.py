"""Completes a job's spec, and checks the rules that span several of its fields."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from trainport.catalogue import MODELS
from trainport.defaults.built_in import resolve_built_in
from trainport.defaults.custom import resolve_custom_dataset
from trainport.defaults.language import recipe, resolve_language, tunes_language
from trainport.defaults.lineage import check_lineage, inherit
from trainport.defaults.loss import resolve_loss, task_implied_by
from trainport.defaults.model import check_size, fit_image_size, resolve_model
from trainport.defaults.parallel import merged, resolve_parallel
from trainport.defaults.parts import Data, given, refuse_other_options
from trainport.defaults.ranking import ranking_recipe, ranks_items, resolve_ranking
from trainport.defaults.script import revise_script
from trainport.defaults.uploads import resolve_upload
from trainport.kinds import TASKS, TaskName, default_task, validation_metrics
from trainport.manifest import Manifest
from trainport.refusal import Refusal, suggest
from trainport.resources import JobWarning
from trainport.script_spec import AnyResolved, ResolvedScriptJob
from trainport.spec import (
    MAX_EPOCHS,
    JobSpec,
    LossSpec,
    ModelSpec,
    OptimizerSpec,
    ResolvedSpec,
    ResumeRequest,
    ScheduleSpec,
)

DETERMINISTIC_MICRO_BATCHES = 8
_LORA_CLASSIFIER_RATE = 3e-4
# A rare label is predicted only once its words outweigh a large negative bias.
_MULTILABEL_NGRAM_RATE = 0.1
_FROZEN = {
    "batch_size": 32,
    "optimizer": {"name": "adamw", "lr": 0.001, "weight_decay": 0.01},
    "schedule": {"name": "cosine"},
}

_TORCH_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 0.001, "momentum": 0.0, "weight_decay": 0.0},
    "adam": {"lr": 0.001, "weight_decay": 0.0},
    "adamw": {"lr": 0.001, "weight_decay": 0.01},
    "muon": {"lr": 0.001, "momentum": 0.95, "weight_decay": 0.1},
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
    manifests = manifests or {}
    if ranks_items(spec):
        data = resolve_ranking(spec.dataset, manifests)
    elif spec.dataset.id and tunes_language(spec, upload := manifests[spec.dataset.id]):
        data = resolve_language(spec, upload, manifests.get(str(spec.dataset.validation)))
    elif spec.dataset.id:
        if spec.model and spec.model.repo and upload.kind == "table" and not spec.dataset.target:
            raise Refusal(
                "dataset.target",
                "Name the column that a classifier is to predict. For a language model, name "
                "dataset.prompt and dataset.completion instead.",
            )
        data = resolve_upload(spec, manifests)
    elif spec.dataset.name == "custom":
        data = resolve_custom_dataset(spec.dataset)
    else:
        data = resolve_built_in(spec.dataset)
    task = _task(spec, data)
    model = resolve_model(spec.model, data, inherits_weights=parent is not None)
    dataset = fit_image_size(data, model)
    check_size(model, data, dataset)
    defaults: dict[str, Any] = {"precision": "tf32"} | _usual(spec, model, data)
    spec = _with_defaults(spec, defaults).model_copy(update={"task": task, "model": model})
    # An epoch has at least one step.
    epochs = spec.epochs or min(spec.max_steps or defaults["epochs"], MAX_EPOCHS)
    batch_size = spec.batch_size or defaults["batch_size"]
    _check_validations(spec, data)
    optimizer = _optimizer(spec.optimizer, defaults["optimizer"])
    spec = spec.model_copy(update={"optimizer": OptimizerSpec(**optimizer)})
    filled = {
        "dataset": dataset,
        "model": model,
        "loss": _loss(spec, data, defaults.get("loss", {})).model_dump(),
        "optimizer": optimizer,
        "schedule": _schedule(spec, epochs),
        "parallel": resolve_parallel(spec.parallel, spec),
        "epochs": epochs,
        "batch_size": batch_size,
        "micro_batch_size": _micro_batch_size(spec, batch_size),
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
    if changes.max_steps and changes.max_steps < (spec.max_steps or math.inf):
        advice = f"Give at least {spec.max_steps}." if spec.max_steps else "Give `epochs`."
        raise Refusal("max_steps", f"This can only raise the job's own max_steps. {advice}")
    revised = changes.model_dump(include={"epochs", "max_steps", "micro_batch_size"})
    if (
        changes.max_steps
        and not changes.epochs
        and spec.epochs == min(spec.max_steps or 0, MAX_EPOCHS)
    ):
        revised["epochs"] = min(changes.max_steps, MAX_EPOCHS)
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


def _usual(spec: JobSpec, model: ModelSpec, data: Data) -> dict[str, Any]:
    if data.target in ("text", "pair"):
        return recipe(spec, model, data)
    if data.target == "item":
        return ranking_recipe(spec, data)
    defaults = MODELS[model.name].defaults
    if model.freeze:
        # Unless the rows vary, the backbone runs only once, and an epoch costs next to nothing.
        varies = data.spec.augment or data.kind == "custom"
        return _FROZEN | {"epochs": 10 if varies else 30}
    if model.lora:
        return defaults | {"optimizer": defaults["optimizer"] | {"lr": _LORA_CLASSIFIER_RATE}}
    if data.target == "labels" and model.name == "ngram_bag":
        return defaults | {"optimizer": defaults["optimizer"] | {"lr": _MULTILABEL_NGRAM_RATE}}
    return defaults


def _with_defaults(spec: JobSpec, defaults: dict[str, Any]) -> JobSpec:
    """For the fields in which null or the schema's default is a choice too."""
    names = {"schedule", "max_grad_norm", *["precision"] * (not spec.deterministic)}
    unset = {name: defaults[name] for name in (names - spec.model_fields_set) & defaults.keys()}
    if "schedule" in unset:
        unset["schedule"] = ScheduleSpec(**unset["schedule"])
    return spec.model_copy(update=unset)


def _loss(spec: JobSpec, data: Data, usual: dict[str, Any]) -> LossSpec:
    loss = resolve_loss(spec.loss, spec.task, data.classes)
    unset = (usual.keys() & given(loss).keys()) - given(spec.loss).keys()
    return loss.model_copy(update={name: usual[name] for name in unset})


def _optimizer(optimizer: OptimizerSpec, usual: dict[str, Any]) -> dict[str, Any]:
    base = usual
    # A model that comes with muon was made for its settings.
    if optimizer.name and not optimizer.name == usual["name"] == "muon":
        base = {"name": optimizer.name} | _TORCH_OPTIMIZERS[optimizer.name]
    refuse_other_options("optimizer", optimizer, base, base["name"])
    return base | given(optimizer)


def _schedule(spec: JobSpec, epochs: int) -> dict[str, Any]:
    schedule, options = spec.schedule, {"step_epochs": math.ceil(epochs / 3), "gamma": 0.1}
    if schedule.name != "step":
        options = {}
    elif spec.max_steps and not (spec.epochs or schedule.step_epochs):
        raise Refusal("schedule.step_epochs", "With max_steps and no `epochs`, give this too.")
    refuse_other_options("schedule", schedule, ["name", "warmup_steps", *options], schedule.name)
    return options | given(schedule)


def _micro_batch_size(spec: JobSpec, batch_size: int) -> int | None:
    if spec.micro_batch_size is None and spec.deterministic:
        return min(batch_size, max(2, math.ceil(batch_size / DETERMINISTIC_MICRO_BATCHES)))
    if spec.micro_batch_size and spec.micro_batch_size > batch_size:
        raise Refusal("micro_batch_size", f"It is part of a batch, so give at most {batch_size}.")
    return spec.micro_batch_size


def _check_validations(spec: JobSpec, data: Data) -> None:
    task = spec.task
    if spec.validate_every_steps and not data.spec.validation:
        detail = "There are no validation rows. Set dataset.validation to a fraction such as 0.1."
        raise Refusal("validate_every_steps", detail)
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
