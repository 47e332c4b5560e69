"""What a job takes over from the job of its `init_from`, and what it may not change."""

from trainport.defaults.parts import given
from trainport.refusal import Refusal
from trainport.spec import JobSpec, ModelSpec, ResolvedSpec

_INPUTS = ("features", "text", "user", "item", "image_size")
# Whether weights fit changed code is for the check to find out.
_FREE_MODEL_OPTIONS = ("dropout", "freeze", "regularization", "code", "bundle", "class_", "args")


def inherit(spec: JobSpec, parent: ResolvedSpec) -> JobSpec:
    """Use the parent's values as defaults. Its seed keeps its validation rows out of training."""
    own, theirs = given(spec.dataset), given(parent.dataset)
    names = ["target", *(_INPUTS if own.keys().isdisjoint([*_INPUTS, "exclude"]) else [])]
    inherited = {name: theirs[name] for name in names if name in theirs and name not in own}
    same_target = own.get("target", theirs.get("target")) == theirs.get("target")
    same_data = same_target and (own.get("id"), own.get("name")) == (parent.dataset.id, None)
    model = given(spec.model) if spec.model else {}
    model = model if {"code", "bundle"} & model.keys() else given(parent.model) | model
    if model["name"] != parent.model.name:
        raise _differs("model.name", parent.model.name)
    changes = {
        "dataset": spec.dataset.model_copy(update=inherited),
        "model": ModelSpec.model_validate(model),
        "task": spec.task or (parent.task if same_data else None),
        "seed": parent.seed if spec.seed is None else spec.seed,
    }
    return spec.model_copy(update=changes)


def check_lineage(spec: ResolvedSpec, parent: ResolvedSpec) -> None:
    for name, value in parent.model:
        if name not in _FREE_MODEL_OPTIONS and getattr(spec.model, name) != value:
            raise _differs(f"model.{name}", value)
    if bool(spec.model.dropout) != bool(parent.model.dropout):
        raise _differs("model.dropout", parent.model.dropout)
    if {spec.dataset.scale_target, parent.dataset.scale_target} == {True, False}:
        wanted = str(parent.dataset.scale_target).lower()
        raise Refusal("dataset.scale_target", f"The weights of init_from need {wanted}. Give that.")
    for name in _INPUTS:
        if getattr(spec.dataset, name) != getattr(parent.dataset, name):
            raise _differs(f"dataset.{name}", getattr(parent.dataset, name))


def _differs(field: str, value: object) -> Refusal:
    return Refusal(
        field,
        f"The weights of init_from fit only its own value, {value!r:.300}. Remove this field, or "
        "init_from.",
    )
