"""Putting the source that a spec names as `code_file` into the spec."""

from importlib.util import decode_source
from pathlib import Path
from typing import Any

from trainport.cli.output import Failure
from trainport.cli.spec_file import MAX_SPEC_BYTES, SpecFile
from trainport.client.base import CODE_PARTS
from trainport.spec import MAX_CODE_CHARACTERS


def with_code(spec: SpecFile) -> dict[str, Any]:
    values = dict(spec.values)
    for name in CODE_PARTS:
        part = values.get(name)
        if isinstance(part, dict) and "code_file" in part:
            where = f"{spec.place(f'{name}.code_file')}: {name}.code_file"
            values[name] = rest = {k: v for k, v in part.items() if k != "code_file"}
            if not isinstance(part["code_file"], str) or "\0" in part["code_file"]:
                raise Failure(f"{where}: Give the path of a Python file.")
            if other := next((f for f in ("code", "bundle") if part.get(f) is not None), None):
                raise Failure(f"{where}: There is a `{other}` too. Remove one of them.")
            rest["code"] = _source(spec.folder / Path(part["code_file"]).expanduser(), where)
    return values


def _source(path: Path, where: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        advice = "Give one Python file, relative to the spec; a folder goes by --bundle."
        raise Failure(f"{where}: Cannot read {path}: {error.strerror}. {advice}") from error
    if len(content.decode(errors="ignore")) > MAX_CODE_CHARACTERS or len(content) > MAX_SPEC_BYTES:
        limit = f"{MAX_CODE_CHARACTERS:,} characters"
        raise Failure(f"{where}: {path} has over {limit}. Send its folder with --bundle.")
    try:
        if b"\0" in content:
            raise SyntaxError("it has zero bytes, as UTF-16 does")
        return decode_source(content)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise Failure(f"{where}: Python cannot read {path}: {error}. Save it as UTF-8.") from error
