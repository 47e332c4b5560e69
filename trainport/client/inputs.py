"""Packing a folder of the caller's own for `script.inputs`."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainport.client.folders import log_skipped, walk
from trainport.client.forms import BLOCK_BYTES
from trainport.errors import TrainportError
from trainport.script_spec import is_local


def local_inputs(spec: Mapping[str, Any], start: Path) -> dict[str, Path]:
    """The paths on this machine that a spec names, by their places. The service judges the rest."""
    script = spec.get("script")
    inputs = script.get("inputs") if isinstance(script, Mapping) else None
    found = {
        place: start / Path(source).expanduser()
        for place, source in (inputs.items() if isinstance(inputs, Mapping) else ())
        if isinstance(source, Path) or (isinstance(source, str) and source and is_local(source))
    }
    for place, path in found.items():
        if not (path.is_file() or path.is_dir()):
            detail = (
                f"The input {place!r} is to be {path}, which is no file or folder. Check the path. "
                "One under the service's --data-root is written without `./` or `/` before it."
            )
            raise TrainportError("invalid_path", detail)
    return found


def within(project: Path, inputs: Mapping[str, Path]) -> list[Path]:
    """Where they lie in the project, whose bundle need not carry them too. Code stays in it."""
    root, found = project.resolve(), []
    for place, path in inputs.items():
        if (real := path.resolve()) == (root / place).resolve():
            found.append(Path(place))
        elif real.is_relative_to(root) and real.suffix != ".py" and not any(real.rglob("*.py")):
            found.append(real.relative_to(root))
    return found


def pack(folder: Path, to: Path) -> None:
    """With all its files, in a zip whose bytes depend only on them. Data seldom compresses well."""
    skipped: list[str] = []
    with zipfile.ZipFile(to, "w") as archive:
        for file in walk(folder, lambda name, _: name.rpartition("/")[2] != ".git", skipped):
            if not file.name.isprintable():
                skipped.append(f"{file.name!r}, whose name is not printable UTF-8")
                continue
            file.add_to(archive, BLOCK_BYTES)
    log_skipped(skipped)
