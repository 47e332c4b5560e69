"""Rewrites pydantic's errors for people: one for each field, by its dotted name, with the fix."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticSerializationError

from trainport.endpoints import NAME_PATTERN
from trainport.refusal import Refusal, suggest
from trainport.resources import FieldError
from trainport.script_spec import SCRIPT_JOB
from trainport.spec import JobSpec
from trainport_service.errors import Rejection

MAX_FIELDS_NAMED = 20

_SHOULD_BE = "Input should be "
_NOT_AN_OBJECT = {"model_type", "model_attributes_type", "dict_type"}
# What other tools call the same thing.
_SYNONYMS = {
    "learning_rate": "lr",
    "scheduler": "schedule",
    "criterion": "loss",
    "gpus": "devices",
    "num_gpus": "devices",
    "world_size": "devices",
    "pretrained": "weights",
}
_VALUE_SYNONYMS = {"gpu": "cuda", "nvidia": "cuda"}
# For the fields whose types alone would not tell what to write.
_HINTS = {
    "dataset.validation": "Give a fraction such as 0.2 for 20%, 0 for none, or an upload's id.",
    "dataset.features": 'For a table, give a list of columns, such as ["age", "town"].',
    "dataset.exclude": 'Give a list of columns, such as ["age"].',
    "early_stopping": 'Give {} for the defaults, or an object such as {"patience": 5}.',
    "parallel": 'Give a strategy such as "ddp", or an object such as {"devices": 2}.',
    "parallel.devices": "Give how many. To say which, use parallel.device_ids.",
    "script": 'Give an object such as {"code": "print(1)"}.',
    "script.args": 'Give a list of words, such as ["--epochs", "3"].',
    "script.requirements": 'Give a list, such as ["timm>=1"].',
    "model.weights": 'Give "imagenet" for torchvision\'s own.',
}
_LEFT_TO_THE_SCRIPT = "A script decides this itself. Remove it, or pass it in script.args."
_NOT_WITH_A_SCRIPT = {
    "init_from": "A script loads its own weights. Remove this, and put them in its bundle.",
    "model": "A script makes its own model. Remove this, or remove `script`.",
}
_ID_PATTERN = re.compile(r"\^([a-z]+)_\[0-9a-f\]\{20\}\$")
_ID_KINDS = {"ds": "dataset", "job": "job", "file": "file"}

Error = Mapping[str, Any]
Model = TypeVar("Model", bound=BaseModel)


def explain(failure: RequestValidationError, route: APIRoute) -> list[FieldError]:
    shape = route.body_field.field_info.annotation if route.body_field else None
    return _explain(failure.errors(), failure.body, shape)


def validated(model: type[Model], body: dict[str, Any]) -> Model:
    """For the routes that read their own body."""
    try:
        value = model.model_validate(body)
        value.model_dump_json()  # An option that is JSON in a string may hold half a character.
    except ValidationError as failure:
        errors = [{**error, "loc": ("body", *error["loc"])} for error in failure.errors()]
        raise invalid(_explain(errors, body, model)) from None
    except RecursionError:
        raise Refusal("body", "An option is JSON that is nested too deep. Flatten it.") from None
    except PydanticSerializationError:
        raise Refusal("body", "An option has an escape that is not text. Remove it.") from None
    return value


def invalid(errors: list[FieldError]) -> Rejection:
    detail = " ".join(f"{error.field}: {error.message}" for error in errors)
    return Rejection(422, "invalid_request", detail, errors)


def _explain(failures: Sequence[Error], body: Any, shape: Any) -> list[FieldError]:
    by_field: dict[str, list[Error]] = {}
    for error in failures:
        source, *location = error["loc"]
        path = _path_in(body, location, error) if source == "body" else location[:1]
        field = dotted(path)
        if field in by_field or len(by_field) < MAX_FIELDS_NAMED:
            by_field.setdefault(field, []).append(error)
    if "job.script" in by_field:
        by_field.pop("job.dataset", None)  # A dataset would not fix it.
    known = list(_fields_of(shape))
    return [
        FieldError(field=field, message=_message(field, errors, known))
        for field, errors in by_field.items()
        # An error inside a value shows which branch of a union was meant.
        if not any(other.startswith(f"{field}.") for other in by_field)
    ]


def dotted(path: Sequence[str | int]) -> str:
    name = ".".join(str(part)[:80] for part in path) if path else "body"
    return name if name.isprintable() else repr(name)[1:-1]


def _path_in(body: Any, location: Sequence[Any], error: Error) -> list[Any]:
    """The steps of a location that lead through the body. The others name branches of unions."""
    path, value, tag = [], body, None
    for index, step in enumerate(location):
        is_last = index == len(location) - 1
        if step == tag:
            tag = None
        elif (isinstance(value, dict) and step in value) or (
            isinstance(value, list) and isinstance(step, int)
        ):
            path.append(step)
            value = value[step]
            tag = value.get("type") if isinstance(step, int) and isinstance(value, dict) else None
        elif is_last and (error["type"] == "missing" or step in ("name", "strategy")):
            path.append(step)  # Absent, or written as a bare string.
    return path


def _message(field: str, errors: list[Error], known: list[str]) -> str:
    first = errors[0]
    if first["type"] == "extra_forbidden":
        if first["loc"][1:] == (SCRIPT_JOB, field) and field in JobSpec.model_fields:
            return _NOT_WITH_A_SCRIPT.get(field, _LEFT_TO_THE_SCRIPT)
        if field.rpartition(".")[2] == "script" and "job.dataset" in known:
            return "Only jobs that Trainport trains can be varied. Submit each script by itself."
        return f"There is no such field. {_suggest_field(field, known)}"
    if first["type"] == "missing":
        is_job = field in ("body", "dataset") and "dataset" in known
        example = ' For example: {"dataset": "synthetic"}' if is_job else ""
        if field.endswith("model.name"):
            example = ' A model with options must be named, as in {"name": "mlp"}.'
        return f"This is required.{example}"
    # Of a union, "a valid string" says nothing beside the branches that were nearly met.
    telling = [error for error in errors if error["type"] != "string_type"] or errors
    head, *others = dict.fromkeys(map(_expectation, telling))
    alternatives = [other.removeprefix(_SHOULD_BE) for other in others]
    message = ", or ".join([head, *alternatives]) + "."
    for error in errors:
        if error["type"] == "literal_error" and isinstance(error["input"], str):
            meant = _VALUE_SYNONYMS.get(error["input"].lower(), error["input"])
            advice = suggest(meant, re.findall(r"'([^']*)'", error["ctx"]["expected"]))
            if advice.startswith("Did you mean"):
                return f"{message} {advice}"
    return f"{message} {_HINTS[field]}" if field in _HINTS else message


def _expectation(error: Error) -> str:
    if error["type"] in _NOT_AN_OBJECT:
        return f"{_SHOULD_BE}a JSON object"
    if error["type"] == "string_pattern_mismatch" and r"\x00" in error["ctx"]["pattern"]:
        return f"{_SHOULD_BE}free of control characters, such as a newline or NUL"
    if error["type"] == "string_pattern_mismatch" and "https?" in error["ctx"]["pattern"]:
        return f"{_SHOULD_BE}a URL that begins with https:// or http://, in ASCII with no spaces"
    if error.get("ctx", {}).get("pattern") == NAME_PATTERN:
        return f"{_SHOULD_BE}up to 63 small letters, digits and `.-_`, with a letter or digit first"
    prefix = _ID_PATTERN.fullmatch(error.get("ctx", {}).get("pattern", ""))
    if prefix and (kind := _ID_KINDS.get(prefix[1])):
        return f"{_SHOULD_BE}a {kind}'s id, {prefix[1]}_ and 20 characters, as in GET /v1/{kind}s"
    return re.sub(", (unable to|got) .*| after validation|^Value error, ", "", error["msg"])


def _suggest_field(field: str, known: list[str]) -> str:
    parent, _, name = field.rpartition(".")
    if parent and field in known:
        return f'Nest it: {{"{parent}": {{"{name}": ...}}}}'
    siblings = [path.rpartition(".")[2] for path in known if path.rpartition(".")[0] == parent]
    name = _SYNONYMS.get(name, name)
    # The shallowest field of each name wins.
    anywhere = {
        path.rpartition(".")[2]: path for path in sorted(known, key=lambda p: -p.count("."))
    }
    if name not in siblings:
        nearest = get_close_matches(name.lower(), anywhere, n=1, cutoff=0.8)
        if nearest and nearest[0] not in siblings:
            return f"Did you mean {anywhere[nearest[0]]!r}?"
    return suggest(name, siblings or known)


def _fields_of(annotation: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + (field.alias or name)
            yield from _fields_of(field.annotation, f"{prefix}{name}.")
    for argument in get_args(annotation):
        yield from _fields_of(argument, prefix)
