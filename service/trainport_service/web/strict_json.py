"""Parses a request's JSON, refusing all that two parsers might read differently."""

import json
import math
from dataclasses import dataclass
from typing import Any

from trainport.refusal import Refusal
from trainport_service.errors import Rejection
from trainport_service.web.validation import dotted

MAX_DEPTH = 32
MAX_VALUES = 50_000

_TOO_DEEP = f"This is nested more than {MAX_DEPTH} levels deep. Flatten it."
_TOO_LARGE = "This number does not fit in 64 bits. Give a smaller one."


@dataclass(frozen=True)
class _RepeatedKey:
    key: str


def parse(body: bytes, max_values: int = MAX_VALUES) -> dict[str, Any]:
    try:
        value = json.loads(body.decode("utf-8-sig"), object_pairs_hook=_to_object)
    except UnicodeDecodeError as error:
        detail = f"The body is not UTF-8: see byte {error.start}. Save it as UTF-8."
        raise Rejection(400, "invalid_json", detail) from None
    except json.JSONDecodeError as error:
        detail = (
            f"The body is not JSON: {error.msg} (line {error.lineno}, column {error.colno}). "
            "Send one JSON object; with curl, a file of JSON is `-d @job.json`."
        )
        raise Rejection(400, "invalid_json", detail) from None
    except RecursionError:
        raise Refusal("body", _TOO_DEEP) from None
    except ValueError:
        raise Refusal("body", _TOO_LARGE) from None
    _check(value, max_values)
    if not isinstance(value, dict):
        raise Refusal("body", "This should be a JSON object, in braces.")
    return value


def _to_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | _RepeatedKey:
    result = {}
    for key, value in pairs:
        if key in result:
            return _RepeatedKey(key)
        result[key] = value
    return result


def _check(root: Any, max_values: int) -> None:
    pending: list[tuple[tuple[str | int, ...], Any]] = [((), root)]
    count = 0
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict | list):
            count += len(value)
            if count > max_values:
                raise Refusal("body", f"This has more than {max_values:,} values. Send fewer.")
            if len(path) >= MAX_DEPTH:
                raise Refusal(dotted(path[:1]), _TOO_DEEP)
            if isinstance(value, dict):
                pending.append((path, "".join(value)))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [((*path, key), item) for key, item in items]
        elif isinstance(value, _RepeatedKey):
            raise Refusal(dotted([*path, value.key]), "This is given twice. Give it once.")
        elif fault := _fault_of(value):
            raise Refusal(dotted(path), fault)


def _fault_of(value: Any) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "This is NaN or infinite. Give a finite number."
    if isinstance(value, int) and abs(value) >= 2**63:
        return _TOO_LARGE
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return "This has half of a surrogate pair, which is not text. Remove it."
    return None
