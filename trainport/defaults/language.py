"""Completes a job that tunes a language model: its columns, and a recipe that trains well."""

import math
from typing import Any

from trainport.defaults.columns import find_column
from trainport.defaults.parts import (
    COMMON_DATASET_OPTIONS,
    Data,
    choose_validation,
    refuse_other_options,
)
from trainport.defaults.splits import check_split
from trainport.kinds import TASKS, TaskName
from trainport.manifest import Manifest
from trainport.refusal import Refusal
from trainport.resources import JobWarning
from trainport.spec import DatasetSpec, JobSpec, ModelSpec

ROLES = ("text", "prompt", "completion", "chosen", "rejected")
# The columns that each layout may have, by their roles.
_CONVENTIONS: list[dict[str, str]] = [
    *(
        {"prompt": prompt, "chosen": "chosen", "rejected": "rejected"}
        for prompt in ("prompt", "instruction", "question", "input")
    ),
    {"chosen": "chosen", "rejected": "rejected"},
    {"text": "messages"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "instruction", "completion": "output"},
    {"text": "text"},
]
# For all weights. An adapter takes ten times as much.
_RATES = {"text": 2e-5, "pair": 5e-6}
_BATCH_SIZE = 8
_WARMUP_SHARE, _MAX_WARMUP_STEPS = 0.03, 100


def language_columns(dataset: DatasetSpec) -> list[str]:
    return [name for role in ROLES if (name := getattr(dataset, role))]


def tunes_language(spec: JobSpec, manifest: Manifest) -> bool:
    """A job with a `target` stays a classifier's, whatever the table's layout."""
    if spec.task:
        return TASKS[spec.task].is_language
    dataset = spec.dataset
    if dataset.prompt or dataset.completion or dataset.chosen or dataset.rejected:
        return True
    is_texts = [column.name.lower() for column in manifest.columns if not column.lists] == ["text"]
    return manifest.kind == "table" and not dataset.target and bool(manifest.layout or is_texts)


def resolve_language(spec: JobSpec, manifest: Manifest, other: Manifest | None) -> Data:
    dataset, manifest, other = spec.dataset, manifest.for_language(), other and other.for_language()
    if manifest.kind != "table":
        raise Refusal(
            "dataset.id", f"This upload holds {manifest.kind}. Give one of chats or texts."
        )
    options = [*COMMON_DATASET_OPTIONS, *ROLES, "max_length", "too_long", "split_by"]
    refuse_other_options("dataset", dataset, options, "a language model")
    roles = {role: name for role in ROLES if (name := getattr(dataset, role))}
    roles = _completed(roles, spec.task, manifest)
    for role, name in roles.items():
        column = find_column(manifest, f"dataset.{role}", name)
        if column.type in ("number", "datetime"):
            raise Refusal(
                f"dataset.{role}",
                f"{name!r} was read as a {column.type}, and has lost its spelling. Upload the file "
                f"with the type text for it.",
            )
        if other and find_column(other, "dataset.validation", name).format != column.format:
            detail = f"Its column {name!r} is not laid out as training's is. Give one that is."
            raise Refusal("dataset.validation", detail)
    filled = {"validation": choose_validation(dataset, manifest.rows), **roles}
    filled["too_long"] = dataset.too_long or "truncate"
    kind = "pairs" if "chosen" in roles else "chats"
    dataset = dataset.model_copy(update=filled)
    warnings = _doubt_about_prompt(roles, manifest)
    if dataset.split_by:
        warnings += check_split(dataset, manifest)
    return Data(dataset, kind, None, rows=manifest.rows, warnings=warnings)


def _doubt_about_prompt(roles: dict[str, str], manifest: Manifest) -> list[JobWarning]:
    chosen = manifest.column(roles.get("chosen", ""))
    if chosen is None or chosen.format or "prompt" in roles:
        return []
    message = (
        "No column is taken as the prompt, so each answer is learnt as a whole text, with no chat "
        "template. If the prompts have a column, name it as dataset.prompt."
    )
    return [JobWarning(code="no_prompt", message=message)]


def recipe(spec: JobSpec, model: ModelSpec, data: Data) -> dict[str, Any]:
    """The defaults that differ from a classifier's."""
    assert data.target is not None
    epochs = spec.epochs or (2 if data.target == "text" else 1)
    rows = min(data.rows, data.spec.limit or data.rows)
    steps = epochs * math.ceil(rows / (spec.batch_size or _BATCH_SIZE))
    if spec.max_steps:
        steps = min(steps, spec.max_steps) if spec.epochs else spec.max_steps
    rate = round(_RATES[data.target] * (10 if model.lora else 1), 9)
    return {
        "epochs": epochs,
        "batch_size": _BATCH_SIZE,
        "optimizer": {"name": "adamw", "lr": rate, "weight_decay": 0.01},
        "schedule": {
            "name": "cosine",
            "warmup_steps": min(int(_WARMUP_SHARE * steps), _MAX_WARMUP_STEPS),
        },
        "max_grad_norm": 1.0,
        "precision": "auto",
    }


def _completed(roles: dict[str, str], task: TaskName | None, manifest: Manifest) -> dict[str, str]:
    """The roles that were given, with those that the table's layout adds to them."""
    present = {column.name for column in manifest.columns}
    is_pairs = TASKS[task].target == "pair" if task else None
    if is_pairs is None and roles:
        is_pairs = bool({"chosen", "rejected"} & roles.keys()) or None
    # Of pairs, supervised training learns the chosen answers.
    from_pairs = [{"prompt": "prompt", "completion": "chosen"}] * (task is not None)
    for convention in [*_CONVENTIONS, *from_pairs]:
        names = convention | roles
        fits = is_pairs in (None, "chosen" in convention) and names.keys() == convention.keys()
        if fits and {name for role, name in names.items() if role not in roles} <= present:
            return names
    wanted = (
        "`chosen` and `rejected`, and perhaps `prompt`"
        if is_pairs
        else ("`prompt` and `completion`, or else `text` for chats or whole texts")
    )
    raise Refusal("dataset", f"Name the columns to learn from as {wanted}, and no others.")
