"""The folders that a script writes to, and what of them can be kept."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainport.protocol import MAX_SCRIPT_FILES, is_artifact_name

OUTPUT = "output"
CHECKPOINT = "checkpoint"
AROUND = "work"
"""Holds only the project, so that what a script writes to `..` is noticed."""
MAX_BYTES = 200 * 2**30
LEFT_OUT_FILE = "trainport-left-out.txt"
_NAMES_SHOWN = 5

Listing = dict[str, os.stat_result]


def entries(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """All but folders, by relative name, the shallowest first. No link is followed."""
    waiting = [""] if not folder.is_symlink() else []
    for prefix in waiting:
        try:
            with os.scandir(folder / prefix) as listing:
                found = sorted(listing, key=lambda entry: entry.name)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError:
            if not prefix:
                raise
            yield prefix, (folder / prefix).lstat()
            continue
        for entry in found:
            try:
                facts = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            if stat.S_ISDIR(facts.st_mode):
                waiting.append(f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, facts


class Omissions:
    """The files that are not kept, by cause."""

    def __init__(self) -> None:
        self._names: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, cause: str, *names: str) -> None:
        self._names[cause] += names

    def admits(self, folder: Path, name: str, facts: os.stat_result, prefix: str = "") -> bool:
        if not stat.S_ISREG(facts.st_mode) or not os.access(folder / name, os.R_OK):
            cause = "Only plain, readable files are kept, so copy a file in place of a link"
        elif not is_artifact_name(prefix + name):
            cause = "A name must be printable, without a backslash, and at most 200 characters"
        else:
            return True
        self.add(cause, name)
        return False

    def messages(self, full_list: str | None = None) -> Iterator[str]:
        for cause, names in self._names.items():
            shown = ", ".join(ascii(name[:200]) for name in names[:_NAMES_SHOWN])
            if (more := len(names) - _NAMES_SHOWN) > 0:
                shown += f" and {more:,} more" + (f", all named in {full_list}" * bool(full_list))
            yield f"Left out {shown}. {cause}."

    def in_full(self) -> str | None:
        """None if the messages name them all."""
        if all(len(names) <= _NAMES_SHOWN for names in self._names.values()):
            return None
        lines = (
            line if line.isprintable() else ascii(line)
            for cause, names in self._names.items()
            for line in (f"# {cause}.", *names)
        )
        return "\n".join(lines) + "\n"


@dataclass
class Room:
    """What may still be kept of one folder."""

    omissions: Omissions
    files: int = MAX_SCRIPT_FILES
    size_bytes: int = MAX_BYTES

    def takes(self, sizes: dict[str, int]) -> bool:
        """All of these files, or none."""
        size_bytes = sum(sizes.values())
        if len(sizes) > self.files or size_bytes > self.size_bytes:
            cause = (
                f"At most {MAX_SCRIPT_FILES:,} files and {MAX_BYTES // 2**30} GiB of a folder are "
                "kept, so pack small files into an archive, or choose with script.keep"
            )
            self.omissions.add(cause, *sizes)
            return False
        self.files, self.size_bytes = self.files - len(sizes), self.size_bytes - size_bytes
        return True


def outputs(folder: Path, prefix: str, omissions: Omissions) -> list[str]:
    room = Room(omissions)
    try:
        return [
            name
            for name, facts in entries(folder)
            if omissions.admits(folder, name, facts, prefix) and room.takes({name: facts.st_size})
        ]
    except OSError as error:
        omissions.add(f"It could not be listed: {error.strerror}", "TRAINPORT_OUTPUT_DIR")
        return []
