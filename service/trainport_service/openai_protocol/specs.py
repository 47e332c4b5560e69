"""Turns a fine-tuning request into an ordinary job's spec."""

import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from sqlmodel import Session

from trainport.refusal import Refusal
from trainport.resources import FieldError
from trainport.spec import JobSpec
from trainport_service.errors import Rejection, quoted
from trainport_service.jobs.inputs import Checked
from trainport_service.openai_protocol import files, tunings
from trainport_service.openai_protocol.requests import FineTuningRequest
from trainport_service.web.validation import invalid, validated

_HOSTED_MODEL = re.compile(r"(gpt-[3-9]|o\d|davinci|babbage)[^/]*")
# The fields of a spec that the protocol's own parameters give.
_PARAMETERS = {
    "dataset.id": "training_file",
    "dataset.validation": "validation_file",
    "model.name": "model",
    "model.repo": "model",
    "init_from": "model",
    "task": "method",
    "epochs": "n_epochs",
    "batch_size": "batch_size",
    "optimizer.lr": "learning_rate_multiplier",
    "loss.beta": "beta",
    "seed": "seed",
}
_ROWS = {
    "generation": '{"messages": [...]}',
    "preference": '{"input": {"messages": [...]}, "preferred_output": [...], '
    '"non_preferred_output": [...]}',
}


@dataclass(frozen=True)
class Translated:
    submitted: JobSpec
    checked: Checked
    multiplier: float | None
    """Of the default learning rate. None if `trainport` gives the rate itself."""


def translate(
    session: Session, asked: FineTuningRequest, check: Callable[[Session, JobSpec], Checked]
) -> Translated:
    settings = _hyperparameters(asked)
    is_dpo = asked.method is not None and asked.method.type == "dpo"
    validation = asked.validation_file
    task = "preference" if is_dpo else "generation"
    given = _start(session, asked.model) | {
        "dataset.id": files.dataset_of(session, "training_file", asked.training_file),
        "dataset.validation": validation
        and files.dataset_of(session, "validation_file", validation),
        "task": task,
        "epochs": settings.get("n_epochs"),
        "batch_size": settings.get("batch_size"),
        "loss.beta": settings.get("beta"),
        "seed": asked.seed,
    }
    # OpenAI trains on every row, where Trainport would hold some out.
    usual = {"dataset.validation": 0, "name": asked.suffix or None}
    usual["model.lora"] = None if "init_from" in given else True

    def checked() -> tuple[JobSpec, Checked]:
        spec = _merged(asked.trainport, given, usual)
        try:
            submitted = validated(JobSpec, spec)
            return submitted, check(session, submitted)
        except Refusal as refusal:
            if refusal.field == "dataset" and "dataset" not in asked.trainport:
                detail = f"This method needs rows such as {_ROWS[task]}. Upload those."
                raise Refusal("training_file", detail) from None
            errors = [FieldError(field=refusal.field, message=refusal.message)]
        except Rejection as rejection:
            if rejection.code != "invalid_request":
                raise
            errors = rejection.errors
        raise invalid([_renamed(error, given) for error in errors])

    submitted, result = checked()
    if multiplier := settings.get("learning_rate_multiplier"):
        given["optimizer.lr"] = result.spec.optimizer.lr * multiplier
        return Translated(*checked(), multiplier)
    return Translated(submitted, result, 1 if submitted.optimizer.lr is None else None)


def _hyperparameters(asked: FineTuningRequest) -> dict[str, Any]:
    """Those that have a value other than `auto`."""
    chosen = asked.hyperparameters
    if method := asked.method:
        other = "dpo" if method.type == "supervised" else "supervised"
        if getattr(method, other):
            raise Refusal(f"method.{other}", f"The method's type is {method.type}. Remove this.")
        part = method.dpo or method.supervised
        if part and part.hyperparameters:
            if chosen and chosen.model_fields_set:
                raise Refusal("hyperparameters", "`method` has them too. Give them only there.")
            chosen = part.hyperparameters
    return {name: value for name, value in chosen or () if value not in (None, "auto")}


def _start(session: Session, model: str) -> dict[str, Any]:
    if model.startswith(("ft:", "job_")):
        try:
            return {"init_from": tunings.job_behind(session, model)}
        except Rejection as rejection:
            raise Refusal("model", rejection.detail) from None
    if _HOSTED_MODEL.fullmatch(model):
        raise Refusal(
            "model",
            f"{quoted(model)} is OpenAI's own. Name a repository on the Hugging Face Hub, such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct.",
        )
    return {"model.name": "huggingface", "model.repo": model}


def _merged(extra: dict[str, Any], given: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    """`extra` may replace what is `usual`, but not what another parameter has `given`."""
    spec = deepcopy(extra)
    for fields in (given, usual):
        for field, value in fields.items():
            if value is None:
                continue
            part, _, name = field.rpartition(".")
            holder = spec.setdefault(part, {}) if part else spec
            if isinstance(holder, str):
                holder = spec[part] = {"name": holder}
            if not isinstance(holder, dict):
                raise Refusal(f"trainport.{part}", "Input should be a JSON object.")
            if holder.setdefault(name, value) != value and fields is given:
                detail = f"`{_PARAMETERS[field]}` decides this. Give it only there."
                raise Refusal(f"trainport.{field}", detail)
    return spec


def _renamed(error: FieldError, given: dict[str, Any]) -> FieldError:
    is_given = given.get(error.field) is not None
    field = _PARAMETERS[error.field] if is_given else f"trainport.{error.field}"
    return FieldError(field=field, message=error.message)
