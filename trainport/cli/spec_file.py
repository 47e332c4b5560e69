"""Reading a job's spec from a file, however it was saved."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainport.cli.output import Failure
from trainport.cli.spec_syntax import Lines, SyntaxProblem, parse_json, parse_yaml
from trainport.errors import TrainportError

MAX_SPEC_BYTES = 2**20


@dataclass(frozen=True)
class SpecFile:
    source: str
    values: dict[str, Any]
    lines: Lines
    folder: Path
    """What the paths in it are relative to."""

    @contextmanager
    def locating_refusals(self) -> Iterator[None]:
        """Restate the service's refusal of some fields with the line that each is on."""
        try:
            yield
        except TrainportError as refusal:
            if not refusal.errors:
                raise
            faults = (f"  {self.place(e.field)}: {e.field}: {e.message}" for e in refusal.errors)
            raise Failure("\n".join(["The service refused the spec.", *faults])) from refusal

    def place(self, field: str) -> str:
        # A key may have dots of its own, as a sweep's `optimizer.lr` does.
        lines = {_steps(".".join(path)): line for path, line in self.lines.items()}
        path = _steps(field)
        if path[-1:] == ("code",) and path not in lines:
            path = (*path[:-1], "code_file")
        while path and path not in lines:
            path = path[:-1]
        return f"{self.source}, line {lines[path]}" if path else self.source


def _steps(field: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^.\[\]]+", field))


def read_spec(argument: str) -> SpecFile:
    """Read the file named `argument`, or standard input for `-`."""
    source = "standard input" if argument == "-" else argument
    try:
        text = _decode(_read(argument, source))
        is_yaml = Path(argument).suffix.lower() in (".yaml", ".yml")
        is_json = argument.lower().endswith(".json") or text.lstrip().startswith("{")
        parse = parse_json if is_json and not is_yaml and text.strip() else parse_yaml
        values, lines = parse(text)
    except SyntaxProblem as problem:
        raise Failure(f"{source}, line {problem.line}: {problem.message}") from problem
    if not isinstance(values, dict):
        fault = "is empty" if values is None else "does not hold a job"
        raise Failure(f'{source} {fault}. A spec is a set of fields, as in {{"dataset": "mnist"}}.')
    return SpecFile(
        source, values, lines, Path(argument).parent if Path(argument).is_file() else Path()
    )


def _read(argument: str, source: str) -> bytes:
    try:
        with sys.stdin.buffer if argument == "-" else Path(argument).open("rb") as file:
            content = file.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise Failure(
            f"Cannot read {source}: {error.strerror}. "
            "Give a JSON or YAML file, or - for standard input."
        ) from error
    if len(content) > MAX_SPEC_BYTES:
        raise Failure(f"{source} is over 1 MiB. Give the job's spec here, not its data.")
    return content


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)  # By the BOM, else by where the zero bytes are.
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise SyntaxProblem(line, "This is not Unicode text. Save the file as UTF-8.") from error
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))
