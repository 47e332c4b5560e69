"""What a job takes over from the job of its `init_from`, and what it may not change."""

from trainport.defaults.language import ROLES
from trainport.defaults.parts import given
from trainport.kinds import is_language
from trainport.refusal import Refusal
from trainport.resources import JobWarning
from trainport.spec import JobSpec, ModelSpec, ResolvedSpec

OVERLAP = "validation_overlap"

_INPUTS = ("features", "text", "user", "item", "image_size")
# Whether weights fit changed code is for the check to find out.
_FREE_MODEL_OPTIONS = (
    "revision",
    "dropout",
    "freeze",
    "flip_average",
    "regularization",
    "code",
    "bundle",
    "class_",
    "args",
)


def inherit(spec: JobSpec, parent: ResolvedSpec) -> JobSpec:
    """Use the parent's values as defaults. Its seed and fraction give its split again."""
    own, theirs = given(spec.dataset), given(parent.dataset)
    if is_language(parent.task):
        # It goes on with any columns, as when pairs follow chats.
        is_same = own.get("id") == theirs["id"] and spec.task in (None, parent.task)
        names = list(ROLES) if is_same and own.keys().isdisjoint(ROLES) else []
    else:
        names = ["target", *(_INPUTS if own.keys().isdisjoint([*_INPUTS, "exclude"]) else [])]
        if own.get("target", theirs.get("target")) == theirs.get("target"):
            names.append("min_target")
    names += ["fit"] * bool(spec.dataset.id)
    inherited = {name: theirs[name] for name in names if name in theirs and name not in own}
    same_source = (spec.dataset.id, spec.dataset.name) == (parent.dataset.id, parent.dataset.name)
    # A custom dataset's held-out part depends on arguments that the job states for itself.
    is_portable = isinstance(parent.dataset.validation, float) or spec.dataset.name != "custom"
    if same_source and is_portable and "validation" not in own:
        inherited["validation"] = parent.dataset.validation
    validation = own.get("validation", inherited.get("validation"))
    if same_source and isinstance(validation, float) and validation and "split_by" not in own:
        inherited["split_by"] = parent.dataset.split_by
    same_target = own.get("target", theirs.get("target")) == theirs.get("target")
    same_data = same_target and (own.get("id"), own.get("name")) == (parent.dataset.id, None)
    if same_data and spec.task in (None, parent.task) and "label_separator" not in own:
        inherited["label_separator"] = parent.dataset.label_separator
    model = given(spec.model) if spec.model else {}
    model = model if {"code", "bundle"} & model.keys() else given(parent.model) | model
    if model.get("lora") is True and parent.model.lora:
        model["lora"] = parent.model.lora
    if model["name"] != parent.model.name:
        raise _differs("model.name", parent.model.name)
    # On a new upload, `red|big` would otherwise become a class.
    keeps_task = parent.task == "ranking" or (same_target and parent.task == "multilabel")
    changes = {
        "dataset": spec.dataset.model_copy(update=inherited),
        "model": ModelSpec.model_validate(model),
        "task": spec.task or (parent.task if same_data or keeps_task else None),
        "seed": parent.seed if spec.seed is None else spec.seed,
    }
    return spec.model_copy(update=changes)


def check_lineage(spec: ResolvedSpec, parent: ResolvedSpec) -> None:
    if is_language(spec.task) != is_language(parent.task):
        detail = f"That job was for {parent.task}, and this is for {spec.task}. Remove init_from."
        raise Refusal("init_from", detail)
    for name, value in parent.model:
        if name not in _FREE_MODEL_OPTIONS and getattr(spec.model, name) != value:
            raise _differs(f"model.{name}", value)
    if spec.model.hidden and bool(spec.model.dropout) != bool(parent.model.dropout):
        raise _differs("model.dropout", parent.model.dropout)
    if {spec.dataset.scale_target, parent.dataset.scale_target} == {True, False}:
        wanted = str(parent.dataset.scale_target).lower()
        raise Refusal("dataset.scale_target", f"The weights of init_from need {wanted}. Give that.")
    if spec.dataset.fit and spec.dataset.fit != (fit := parent.dataset.fit or "crop"):
        raise _differs("dataset.fit", fit)
    for name in () if is_language(spec.task) else _INPUTS:
        if getattr(spec.dataset, name) != getattr(parent.dataset, name):
            raise _differs(f"dataset.{name}", getattr(parent.dataset, name))


def overlap_warning(
    spec: ResolvedSpec, parent: ResolvedSpec, parent_overlapped: bool
) -> JobWarning | None:
    """Whether the job may validate on rows that its weights have already been trained on."""
    own, theirs = spec.dataset, parent.dataset
    if theirs.id and own.validation == theirs.id:
        cause = "The upload that validates is the one that init_from trained on"
    elif not isinstance(own.validation, float) or not own.validation or own.name != theirs.name:
        return None
    elif own.id != theirs.id:
        cause = "If this upload shares rows with that of init_from, some may validate here"
    elif own.name == "synthetic" and spec.seed != parent.seed:
        return None  # Another seed draws other rows.
    elif changed := [name for name, value in _split(spec).items() if value != _split(parent)[name]]:
        cause = f"With another {' and '.join(changed)} than init_from, other rows validate"
    elif parent_overlapped:
        cause = "The job of init_from had this warning, and the same rows validate"
    else:
        return None
    message = (
        f"{cause}. Rows that the weights were trained on would make the scores too good. For fair "
        "ones, keep the first job's data and split, or validate on an upload of new rows."
    )
    return JobWarning(code=OVERLAP, message=message)


def _split(spec: ResolvedSpec) -> dict[str, object]:
    """What decides which rows validate. `limit` does not: it samples the other rows."""
    names = ("validation", "split_by", "target", "samples", "code", "bundle", "args")
    fields = {f"dataset.{name}": getattr(spec.dataset, name) for name in names}
    return fields | {"seed": spec.seed, "task": spec.task}


def _differs(field: str, value: object) -> Refusal:
    return Refusal(
        field,
        f"The weights of init_from fit only its own value, {value!r:.300}. Remove this field, or "
        "init_from.",
    )
