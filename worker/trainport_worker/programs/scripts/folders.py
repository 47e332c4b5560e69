"""The folders that a script writes to, and which of their files are kept."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from trainport.protocol import is_artifact_name

OUTPUT = "output"
CHECKPOINT = "checkpoint"
MAX_OUTPUT_FILES = 1000
MAX_OUTPUT_BYTES = 50 * 2**30


def entries(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """All but folders, by relative name, the shallowest first. No link is followed."""
    waiting = [folder] if not folder.is_symlink() else []
    for parent in waiting:
        try:
            found = [(path, path.lstat()) for path in sorted(parent.iterdir())]
        except (FileNotFoundError, NotADirectoryError):
            continue
        for path, facts in found:
            if stat.S_ISDIR(facts.st_mode):
                waiting.append(path)
            else:
                yield path.relative_to(folder).as_posix(), facts


def outputs(scratch_dir: Path, node: int) -> tuple[dict[str, Path], list[str]]:
    """The artifacts by name, and what was left out. For when the script's processes are gone."""
    folder, prefix = scratch_dir / OUTPUT, f"node{node}/" if node else ""
    kept: dict[str, Path] = {}
    skipped: dict[str, list[str]] = {}
    omissions = []
    room = MAX_OUTPUT_BYTES
    try:
        for name, facts in entries(folder):
            if not stat.S_ISREG(facts.st_mode) or not os.access(folder / name, os.R_OK):
                cause = "Only plain, readable files are kept, so copy a file in place of a link"
            elif not is_artifact_name(prefix + name):
                cause = "A name must be printable, without a backslash, and at most 200 characters"
            elif len(kept) >= MAX_OUTPUT_FILES or facts.st_size > room:
                cause = (
                    f"At most {MAX_OUTPUT_FILES:,} files and {MAX_OUTPUT_BYTES // 2**30} GiB are "
                    "kept, so pack small files into an archive"
                )
            else:
                kept[prefix + name] = folder / name
                room -= facts.st_size
                continue
            skipped.setdefault(cause, []).append(name)
    except OSError as error:
        omissions.append(f"Not all of the outputs could be listed: {error.strerror}.")
    for cause, names in skipped.items():
        message = f"Left out {len(names):,} of the outputs, such as {names[0][:200]!a}. {cause}."
        omissions.append(message)
    return kept, omissions
