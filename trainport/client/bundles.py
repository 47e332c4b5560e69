"""Packing a folder of code, and naming the result in a spec."""

import zipfile
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trainport.client.base import CODE_PARTS
from trainport.client.folders import Entry, log_skipped, walk
from trainport.client.forms import BLOCK_BYTES
from trainport.client.gitignore import GitIgnore
from trainport.errors import TrainportError

MAX_BYTES = 256 * 2**20
MAX_FILES = 20_000
LARGEST_SHOWN = 5

_NEVER_PACKED = frozenset({".git", "__pycache__"})


def pack(folder: Path, to: Path, without: Collection[Path] = ()) -> None:
    """Write a zip whose bytes depend only on the files' names, contents and executable bits."""
    with zipfile.ZipFile(to, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in _choose_files(folder, without):
            file.add_to(archive, BLOCK_BYTES)


def parts_without_code(spec: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The parts of a spec that a bundle is for, each as a set of fields."""
    parts = {}
    for name in CODE_PARTS:
        part = {"name": "custom"} if spec.get(name) == "custom" else spec.get(name)
        if not isinstance(part, Mapping) or any(
            part.get(f) is not None for f in ("code", "bundle")
        ):
            continue
        if name == "script" or part.get("name") == "custom" or part.get("class"):
            parts[name] = dict(part)
    if not parts:
        raise TrainportError(
            "unused_bundle",
            "No part of the spec takes the bundle. It goes to a `script`, or a `model`, `loss` or "
            "`dataset` with a `class`, that has no `code`, `code_file` or `bundle` of its own.",
        )
    return parts


def _choose_files(folder: Path, without: Collection[Path]) -> list[Entry]:
    if not folder.is_dir():
        raise TrainportError("invalid_path", f"{folder} is not a folder. Give the code's folder.")
    root = folder.resolve()
    rules = GitIgnore(root)

    def wanted(name: str, is_folder: bool) -> bool:
        path = root / name
        if path.name in _NEVER_PACKED or (is_folder and _is_environment(path)):
            return False
        return Path(name) not in without and not rules.ignores(path, is_folder)

    files, skipped, size = list[Entry](), list[str](), 0
    for file in walk(root, wanted, skipped, confined=True):
        if not _NEVER_PACKED.isdisjoint(file.path.relative_to(root).parts):  # By way of a link.
            continue
        _check_name(file.name)
        files.append(file)
        size += file.size
        if len(files) > MAX_FILES:
            break
    if len(files) > MAX_FILES or size > MAX_BYTES:
        raise _too_large(folder, files)
    log_skipped(skipped)
    if not files:
        detail = f"{folder} holds no file that .gitignore leaves. Check the path and its rules."
        raise TrainportError("invalid_path", detail)
    return files


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").is_file() or (folder / "conda-meta").is_dir()


def _check_name(name: str) -> None:
    try:
        name.encode()
    except UnicodeEncodeError:
        detail = f"The name {name!r} is not UTF-8. Rename it, or add it to .gitignore."
        raise TrainportError("invalid_path", detail) from None


def _too_large(folder: Path, files: list[Entry]) -> TrainportError:
    by_count = len(files) > MAX_FILES
    limit = f"{MAX_FILES:,} files" if by_count else f"{MAX_BYTES // 2**20} MiB"
    tops = ["".join(file.name.partition("/")[:2]) for file in files]
    counts, sizes = Counter(tops), Counter[str]()
    for top, file in zip(tops, files, strict=True):
        sizes[top] += file.size
    lines = [f"{folder} holds more than {limit}. The largest parts{' so far' * by_count}:"]
    for top, _ in (counts if by_count else sizes).most_common(LARGEST_SHOWN):
        line = f"  {top}  {sizes[top] / 2**20:,.1f} MiB"
        if top.endswith("/"):
            largest = max((f for f in files if f.name.startswith(top)), key=lambda f: f.size)
            line += f" in {counts[top]:,} file{'s' * (counts[top] > 1)}, such as {largest.name}"
        lines.append(line)
    lines.append(
        "Add what the code does not need to .gitignore. Data goes by `trainport upload`, "
        "or to a script as an input."
    )
    return TrainportError("too_large", "\n".join(lines))
