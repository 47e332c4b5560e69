"""Finds the changes between two OpenAPI documents that would break a program."""

LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")


def breaks(old, new):
    comparison = Comparison(old, new)
    for path, methods in old["paths"].items():
        for method, before in methods.items():
            place = f"{method.upper()} {path}"
            if after := new["paths"].get(path, {}).get(method):
                yield from comparison.operation(place, before, after)
            else:
                yield f"{place} is gone"


class Comparison:
    def __init__(self, old, new):
        self._old, self._new = old["components"]["schemas"], new["components"]["schemas"]

    def operation(self, place, old, new):
        yield from self._schema(f"{place} parameters", *map(_parameters, (old, new)), sent=True)
        bodies = [operation.get("requestBody", {}) for operation in (old, new)]
        if bodies[1].get("required") and not bodies[0].get("required"):
            yield f"{place} needs a body"
        yield from self._content(f"{place} body", *bodies, sent=True)
        for status, reply in old["responses"].items():
            now = new["responses"].get(status, {})
            yield from self._content(f"{place} {status}", reply, now, sent=False)

    def _content(self, place, old, new, sent):
        for kind, before in old.get("content", {}).items():
            after = new.get("content", {}).get(kind)
            if after is None:
                yield f"{place} is no longer {kind}"
            else:
                yield from self._schema(
                    place, *(s.get("schema", {}) for s in (before, after)), sent
                )

    def _schema(self, place, old, new, sent):
        """What is `sent` may only be allowed more; what is received may only gain."""
        if sent and "default" in old and old["default"] != new.get("default"):
            yield f"{place} has another default"
        befores, afters = _choices(old, self._old), _choices(new, self._new)
        if not sent and _types(befores) and not _types(afters) <= _types(befores):
            yield f"{place} may have another type"
        for before in befores:
            alike = [after for after in afters if _types([before]) <= _types([after])]
            findings = [list(self._choice(place, before, after, sent)) for after in alike]
            is_needed = sent or before.get("type") != "null"
            yield from min(findings, key=len, default=[f"{place} lost a type"] * is_needed)

    def _choice(self, place, old, new, sent):
        if _values(new) and not (_values(old) <= _values(new) and (_values(old) or not sent)):
            yield f"{place} lost a value"
        if sent:
            yield from (f"{place} has a stricter {rule}" for rule in _stricter(old, new))
        was, now = (set(schema.get("required", [])) for schema in (old, new))
        for name in sorted(now - was if sent else was - now):
            yield f"{place}.{name} is {'now' if sent else 'no longer'} required"
        fields = new.get("properties", {})
        for name, field in old.get("properties", {}).items():
            if name in fields:
                yield from self._schema(f"{place}.{name}", field, fields[name], sent)
            else:
                yield f"{place}.{name} is gone"
        for key in ("items", "additionalProperties"):
            if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
                yield from self._schema(f"{place}[]", old[key], new[key], sent)


def _parameters(operation):
    given = operation.get("parameters", [])
    return {
        "properties": {parameter["name"]: parameter["schema"] for parameter in given},
        "required": [parameter["name"] for parameter in given if parameter.get("required")],
    }


def _choices(schema, named):
    if "$ref" in schema:
        return _choices(named[schema["$ref"].rpartition("/")[2]], named)
    union = schema.get("anyOf") or schema.get("oneOf")
    return [choice for part in union for choice in _choices(part, named)] if union else [schema]


def _types(choices):
    kinds = [choice.get("type", []) for choice in choices]
    return {name for kind in kinds for name in ([kind] if isinstance(kind, str) else kind)}


def _values(schema):
    return {schema["const"]} if "const" in schema else set(schema.get("enum", []))


def _stricter(old, new):
    for rule, value in new.items():
        was = old.get(rule)
        if (
            (rule in LOWER_BOUNDS and (was is None or value > was))
            or (rule in UPPER_BOUNDS and (was is None or value < was))
            or (rule == "pattern" and value != was)
        ):
            yield rule
