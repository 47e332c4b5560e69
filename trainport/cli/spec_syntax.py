"""JSON and YAML, read so that nothing is silently lost and each field's line is known."""

import json
import re
from typing import Any

import yaml

MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_CHARACTERS = 2**21

FieldPath = tuple[str, ...]
Lines = dict[FieldPath, int]

_TOO_DEEP = f"This is nested more than {MAX_DEPTH} deep, which no spec is."
_JSON_ADVICE = "JSON takes straight double quotes, no comments and no comma before a bracket."
_YAML_ADVICE = "Check the colons, the quotes and the indentation, which takes spaces, not tabs."
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?|[][{},\n]')
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
# As in YAML 1.2. PyYAML follows 1.1, where 1e-3 is text, `no` is false, 010 is 8 and 1:30 is 90.
# ruamel.yaml reads the argument 007 as 7, and 2024-01-31 as a date.
# A number with a leading zero stays text, which the service reads as a number where it wants one.
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,99}(?:_[0-9]+){0,30})")
_FLOAT = re.compile(rf"[-+]?(?![0-9_]+$)(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_CORE_TAGS = {f"tag:yaml.org,2002:{n}" for n in ("str", "seq", "map", "int", "float", "bool")}
_UNTAGGED = "?"


class SyntaxProblem(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line
        self.message = message


def parse_json(text: str) -> tuple[Any, Lines]:
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        advice = _pasting_advice(text, error.lineno) or _JSON_ADVICE
        message = f"{error.msg.removesuffix(' at')} at column {error.colno}. {advice}"
        raise SyntaxProblem(error.lineno, message) from error
    except RecursionError as error:
        raise SyntaxProblem(1, _TOO_DEEP) from error
    except ValueError as error:
        raise SyntaxProblem(1, "A number here has thousands of digits. Shorten it.") from error
    return values, _json_lines(text)


def parse_yaml(text: str) -> tuple[Any, Lines]:
    try:
        documents = list(yaml.compose_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        raise _restated(error, text) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SyntaxProblem(line, "There is a control character here. Remove it.") from error
    except RecursionError as error:
        raise SyntaxProblem(1, _TOO_DEEP) from error
    documents = [node for node in documents if node.value != ""]
    if len(documents) > 1:
        raise SyntaxProblem(_line(documents[1]), "A second document begins. Give one job a file.")
    expansion = _Expansion()
    return (expansion.value(documents[0], (), 1) if documents else None), expansion.lines


def _note(lines: Lines, path: FieldPath, line: int) -> None:
    if path in lines:
        raise SyntaxProblem(line, f"{'.'.join(path)} is also on line {lines[path]}. Keep one.")
    lines[path] = line


def _json_lines(text: str) -> Lines:
    """Walk a text that is known to be JSON. `path` has a key or an index for each open bracket."""
    lines: Lines = {}
    path: list[str | int] = []
    line = 1
    for token in _JSON_TOKEN.finditer(text):
        if token[2]:
            path[-1] = json.loads(token[1])
            _note(lines, tuple(map(str, path)), line)
        elif token[0] in ("{", "["):
            path.append("" if token[0] == "{" else 0)
        elif token[0] in ("}", "]"):
            path.pop()
        elif token[0] == "," and isinstance(path[-1], int):
            path[-1] += 1
        if len(path) > MAX_DEPTH:
            raise SyntaxProblem(line, _TOO_DEEP)
        line += token[0].count("\n")
    return lines


class _Loader(yaml.BaseLoader):
    """Marks each value that has neither quotes nor a tag."""


_Loader.add_implicit_resolver(_UNTAGGED, re.compile(""), None)


class _Expansion:
    """Writes out a document's aliases, within limits. No YAML library has any on those."""

    def __init__(self) -> None:
        self.lines: Lines = {}
        self._values = self._characters = 0

    def value(self, node: yaml.Node, path: FieldPath, line: int) -> Any:
        """`line` is that of the field's name, as an alias's node lies elsewhere."""
        if node.tag != _UNTAGGED and node.tag not in _CORE_TAGS:
            raise SyntaxProblem(_line(node), f"A spec cannot use the tag {node.tag}. Remove it.")
        if len(path) > MAX_DEPTH:
            raise SyntaxProblem(line, f"{_TOO_DEEP} Does an alias refer to itself?")
        self._values += 1
        self._characters += len(node.value) + (len(path[-1]) if path else 0)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            message = f"This expands past {MAX_VALUES:,} values or 2 MiB. Make the spec smaller."
            raise SyntaxProblem(line, message)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*path, str(i)), line) for i, item in enumerate(node.value)]
        return node.value if node.tag.endswith(":str") else _scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, path: FieldPath) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own = {}
        for key, value in node.value:
            line = _line(key)
            if not isinstance(key, yaml.ScalarNode):
                raise SyntaxProblem(line, "A field's name must be plain text.")
            _note(self.lines, (*path, key.value), line)
            own[key.value] = self.value(value, (*path, key.value), line)
            if key.value == "<<" and key.tag == _UNTAGGED:
                merged = own.pop("<<")
                for base in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(base, dict):
                        raise SyntaxProblem(line, "<< takes a set of fields, or a list of them.")
                    inherited = base | inherited
        return inherited | own


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def _restated(error: yaml.MarkedYAMLError, text: str) -> SyntaxProblem:
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    message = f"Not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context}, from line {error.context_mark.line + 1})"
    return SyntaxProblem(line, f"{message}. {_pasting_advice(text, line) or _YAML_ADVICE}")


def _pasting_advice(text: str, line: int) -> str | None:
    """What a web page or a chat has left on this line, or on the one before, that breaks it."""
    for number, content in enumerate(text.split("\n")[:line], start=1):
        if number >= line - 1:
            if content.startswith("```"):
                return "Remove the ``` lines around the spec."
            if re.search("[\u00a0\u2000-\u200b\u202f\u3000]", content):
                return f"Line {number} has a no-break or other special space. Type a plain one."
    return None


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
