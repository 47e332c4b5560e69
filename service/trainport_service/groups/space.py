"""Turns a sweep's parameters into the settings of its trials, and those into specs. Pure."""

import copy
import itertools
import json
import math
import random
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from trainport.groups import DEFAULT_RANDOM_TRIALS, MAX_TRIALS, Choice, Range
from trainport.refusal import Refusal, suggest
from trainport.spec import JobSpec, Part
from trainport_service.web.validation import dotted

Setting = dict[str, Any]
"""A value for each swept field, by its dotted path."""

_DRAWS_PER_TRIAL = 50


def settings(
    parameters: Mapping[str, Choice], trials: int | None, seed: int
) -> tuple[Literal["grid", "random"], list[Setting]]:
    """No two are the same, so a small space gives fewer than `trials`."""
    for path, choice in parameters.items():
        _check(path, choice)
    lists = [choice for choice in parameters.values() if isinstance(choice, list)]
    if len(lists) == len(parameters):
        size = math.prod(map(len, lists))
        if size <= (trials or MAX_TRIALS):
            grid = (dict(zip(parameters, each, strict=True)) for each in itertools.product(*lists))
            return "grid", list(_distinct(grid))
        if trials is None:
            raise Refusal(
                "trials",
                f"The grid has {size:,} combinations, and a sweep at most {MAX_TRIALS} trials. "
                "Give fewer values, or `trials` to try that many at random.",
            )
    count, chance = trials or DEFAULT_RANDOM_TRIALS, random.Random(seed)
    draws = (
        {path: _draw(path, parameters[path], chance) for path in sorted(parameters)}
        for _ in range(count * _DRAWS_PER_TRIAL)
    )
    return "random", list(itertools.islice(_distinct(draws), count))


def extremes(parameters: Mapping[str, Choice]) -> Iterator[Setting]:
    """Every listed value and both ends of every range, one at a time."""
    for path, choice in parameters.items():
        values = _bounds(path, choice) if isinstance(choice, Range) else choice
        yield from ({path: value} for value in values)


def applied(job: Mapping[str, Any], setting: Setting) -> dict[str, Any]:
    """The job with these values. A whole part is set before any field within it."""
    body = dict(job)
    for path in sorted(setting, key=lambda path: path.count(".")):
        *parents, name = path.split(".")
        holder = body
        for parent in parents:
            inner = holder.get(parent) or {}
            if inner is True:  # A part that is switched on with its defaults, as `lora` can be.
                inner = {}
            if isinstance(inner, str) and holder is body:
                inner = _expanded(parent, inner)
            if not isinstance(inner, dict):
                raise _refusal(path, f"{parent} is not a set of fields, so it has no {name}.")
            holder[parent] = dict(inner)
            holder = holder[parent]
        holder[name] = copy.deepcopy(setting[path])
    return body


def _expanded(field: str, text: str) -> object:
    kinds = _kinds_at(field)
    part = next((k for k in kinds if isinstance(k, type) and issubclass(k, Part)), None)
    return part.expand(text) if part else text


def _distinct(candidates: Iterator[Setting]) -> Iterator[Setting]:
    seen = set()
    for setting in candidates:
        if (key := json.dumps(setting, sort_keys=True)) not in seen:
            seen.add(key)
            yield setting


def _draw(path: str, choice: Choice, chance: random.Random) -> Any:
    if isinstance(choice, list):
        return chance.choice(choice)
    low, high = _bounds(path, choice)
    is_whole = isinstance(low, int)
    top = high + 1 if is_whole else high
    if choice.log:
        drawn = math.exp(chance.uniform(math.log(low), math.log(top)))
    else:
        drawn = chance.uniform(low, top)
    # Four digits tell a range's values apart, and are short enough to read and to copy.
    digits = 4 + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
    return min(high, max(low, math.floor(drawn) if is_whole else float(f"{drawn:.{digits}g}")))


def _bounds(path: str, span: Range) -> tuple[float, float]:
    """Both are of type int for a field of whole numbers."""
    kinds = _kinds_at(path)
    looks_whole = isinstance(span.min, int) and isinstance(span.max, int)
    if float in kinds or (Any in kinds and not looks_whole):
        return float(span.min), float(span.max)
    if int not in kinds and Any not in kinds:
        raise _refusal(path, "This field is not a number, so it takes no range. Give a list.")
    if span.min % 1 or span.max % 1:
        raise _refusal(path, "This field takes whole numbers. Give a whole min and max.")
    return int(span.min), int(span.max)


def _check(path: str, choice: Choice) -> None:
    _kinds_at(path)
    if isinstance(choice, Range):
        low, high = _bounds(path, choice)
        if low >= high:
            raise _refusal(path, "min must be less than max. For one value, give a list.")
        if choice.log and low <= 0:
            raise _refusal(path, "With `log`, min must be more than 0.")


def _kinds_at(path: str) -> list[Any]:
    """The types that a field of a job takes. Within `args` and the like, that is `Any`."""
    kinds: list[Any] = [JobSpec]
    for step in path.split("."):
        fields = {
            field.alias or name: field.annotation
            for kind in kinds
            if isinstance(kind, type) and issubclass(kind, BaseModel)
            for name, field in kind.model_fields.items()
        }
        if step in fields:
            kinds = list(_alternatives(fields[step]))
        elif step and any(kind is Any or get_origin(kind) is dict for kind in kinds):
            kinds = [Any]
        else:
            raise _refusal(path, f"A job has no such field. {_nearest(path)}")
    return kinds


def _nearest(path: str) -> str:
    known = list(_paths(JobSpec))
    name = path.rpartition(".")[2].replace("learning_rate", "lr")
    same_name = [other for other in known if other.rpartition(".")[2] == name]
    return f"Did you mean {same_name[0]!r}?" if len(same_name) == 1 else suggest(path, known)


def _paths(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + (field.alias or name)
        for kind in _alternatives(field.annotation):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _paths(kind, f"{prefix}{name}.")


def _alternatives(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for argument in get_args(annotation):
            yield from _alternatives(argument)
    else:
        yield annotation


def _refusal(path: str, message: str) -> Refusal:
    return Refusal(dotted(["parameters", path]), message)
