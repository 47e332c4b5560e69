"""Makes versions of what a script has written in its project folder, each of whole saves only.

The host makes them while the script runs, and the agent makes the last one. They share a `Ledger`.
"""

import hashlib
import os
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal, Self

from pathspec import PathSpec
from pydantic import BaseModel

from trainport.files import sha256_of
from trainport.protocol import MAX_SCRIPT_FILES, ProjectFile
from trainport.script_spec import keep_rules
from trainport_worker.programs.scripts.folders import Listing, Omissions, Room, entries
from trainport_worker.programs.scripts.saves import by_save, is_log, save_of, series_of

LEDGER_FILE, ENDING_FILE = "project.json", "ending.json"
POSITION_FILE = ".trainport/position-1.json"
_BLOCK_BYTES = 2**20
_NEVER = PathSpec.from_lines("gitignore", ["__pycache__/", "*.py[co]", ".nfs*", "/.trainport/"])
_CACHES = PathSpec.from_lines(
    "gitignore",
    [
        *("cache/", ".cache/", ".*_cache/", "hf_cache/", "models--*/", "datasets--*/", ".locks/"),
        *(".triton/", "torchinductor_*/", ".git/", ".venv/", "*.egg-info/", ".ipynb_checkpoints/"),
    ],
)

Stamp = tuple[int, int, int]


def stamp_of(facts: os.stat_result) -> Stamp:
    return facts.st_size, facts.st_mtime_ns, facts.st_ino


class Ledger(BaseModel):
    root: Path
    keep: list[str] | None
    began_ns: int
    """By the disk's clock. Whatever was given to the script has not changed since."""
    files: dict[str, ProjectFile]
    """The version that the service has."""
    stamps: dict[str, Stamp]


def read_ledger(folder: Path) -> Ledger:
    return Ledger.model_validate_json((folder / LEDGER_FILE).read_bytes())


def content_in(frozen: Path, sha256: str) -> Path:
    return frozen / f"content-{sha256}"


class Ending(BaseModel):
    """The host's latest look at the script."""

    how: Literal["unknown", "signalled", "exited", "succeeded"] = "unknown"
    at_ns: int = 0
    open_files: dict[str, bool] = {}
    """Those that were open for writing then, and whether each is a log."""
    position: str | None = None


@dataclass
class Version:
    files: dict[str, ProjectFile] = field(default_factory=dict)
    stamps: dict[str, Stamp] = field(default_factory=dict)
    sources: dict[str, Path] = field(default_factory=dict)
    """Where its new contents lie, by SHA-256."""
    held: list[str] = field(default_factory=list)
    """Changed files whose last whole version stands in for them, if they have one."""


class Project:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._rules = keep_rules(ledger.keep or [])
        self._keeps_all = ledger.keep is None or (
            bool(ledger.keep) and all(pattern.startswith("!") for pattern in ledger.keep)
        )
        self.is_kept = cache(self._is_kept)

    @classmethod
    def begin(
        cls, scratch_dir: Path, root: Path, keep: list[str] | None, restored: Iterable[ProjectFile]
    ) -> Self:
        """From now on, whatever changes in `root` is the script's own."""
        files = {file.name: file for file in restored}
        stamps = {name: stamp_of((root / name).stat()) for name in files if name != POSITION_FILE}
        path = scratch_dir / "began"
        path.touch()
        began_ns = path.stat().st_ctime_ns
        while path.stat().st_ctime_ns == began_ns:  # A disk's clock moves in ticks.
            time.sleep(0.001)
            path.touch()
        ledger = Ledger(root=root, keep=keep, began_ns=began_ns, files=files, stamps=stamps)
        path.write_text(ledger.model_dump_json(), encoding="utf-8")
        path.replace(scratch_dir / LEDGER_FILE)
        return cls(ledger)

    def written(self, omissions: Omissions, prefix: str = "") -> Listing:
        """What the script has made or changed, in this attempt or an earlier one."""
        ledger, known = self.ledger, set(self.ledger.stamps.values())
        return {
            name: facts
            for name, facts in entries(ledger.root)
            if (facts.st_ctime_ns > ledger.began_ns or stamp_of(facts) in known)
            and self.is_kept(name) is not None
            and omissions.admits(ledger.root, name, facts, prefix)
        }

    def changed(self, written: Listing) -> list[str]:
        stamps = self.ledger.stamps
        return [name for name, facts in written.items() if stamps.get(name) != stamp_of(facts)]

    def version(
        self,
        written: Listing,
        unfinished: Collection[str],
        omissions: Omissions,
        *,
        freeze_in: Path | None = None,
        logs: Collection[str] = (),
        may_be_replacing: bool = True,
    ) -> Version:
        """For each of the `unfinished` saves, the last version's stays. While the script runs,
        new files are frozen in a folder, where they cannot change on their way."""
        version, saves, changed = Version(), by_save(written), set(self.changed(written))
        held, room = set(unfinished), Room(omissions)

        def worth(save: str) -> tuple[bool, int, int]:
            is_kept = any(map(self.is_kept, saves[save]))
            newest_ns = max(written[name].st_mtime_ns for name in saves[save])
            return not is_kept, save.rstrip("/").count("/"), -newest_ns

        sizes = {save: {name: written[name].st_size for name in saves[save]} for save in saves}
        chosen = [save for save in sorted(saves, key=worth) if room.takes(sizes[save])]
        # The small ones first, before they change again.
        for save in sorted(set(chosen) - held, key=lambda save: sum(sizes[save].values())):
            try:
                files = [
                    self._take(name, written[name], version, freeze_in, logs)
                    if name in changed
                    else self.ledger.files[name]
                    for name in saves[save]
                ]
            except (_Changed, FileNotFoundError):
                held.add(save)
            else:
                version.files |= {file.name: file for file in files}
                version.stamps |= {name: stamp_of(written[name]) for name in saves[save]}
        awaiting = held.intersection(chosen)
        version.held = sorted(name for name in changed if save_of(name) in awaiting)

        # A script may remove its old state before it has saved the next.
        has_news = any(not is_log(name) and name not in logs for name in changed & {*version.files})
        awaited = set(map(series_of, held))
        for name, file in self.ledger.files.items():
            save = save_of(name)
            is_replaced = series_of(save) in awaited or (may_be_replacing and not has_news)
            lingers = save not in saves and is_replaced and len(version.files) < MAX_SCRIPT_FILES
            if name != POSITION_FILE and (save in held or lingers):
                version.files[name], version.stamps[name] = file, self.ledger.stamps[name]
        _drop_displaced(version, written)
        return version

    def add_position(self, version: Version, position: str | None, folder: Path) -> None:
        """It travels with the files, for the attempt that goes on from them."""
        if not version.files:
            return
        if earlier := self.ledger.files.get(POSITION_FILE):
            version.files[POSITION_FILE] = earlier
        if position:
            with suppress(OSError):
                size_bytes = (path := folder / "position").write_bytes(position.encode())
                version.sources[sha256 := sha256_of(path)] = path
                version.files[POSITION_FILE] = ProjectFile(
                    name=POSITION_FILE, sha256=sha256, size_bytes=size_bytes, is_kept=False
                )

    def _is_kept(self, name: str) -> bool | None:
        """False: it only comes back on later attempts. None: not even that."""
        if _NEVER.match_file(name) or (named := self._rules.check_file(name).include) is False:
            return None
        return named or (None if _CACHES.match_file(name) else self._keeps_all)

    def _take(
        self,
        name: str,
        facts: os.stat_result,
        version: Version,
        freeze_in: Path | None,
        logs: Collection[str],
    ) -> ProjectFile:
        path = self.ledger.root / name
        if freeze_in is None:
            sha256 = sha256_of(path)
        else:
            original, path = path, freeze_in / hashlib.sha256(name.encode()).hexdigest()
            # A numbered save is written once, so a link guards it as well as a copy would.
            if save_of(name) != name and not (is_log(name) or name in logs):
                path.hardlink_to(original)
                sha256, now = sha256_of(path), path.stat()
            else:
                sha256, now = _copy(original, path, facts.st_size), original.stat()
            has_grown = (is_log(name) or name in logs) and now.st_size >= facts.st_size
            if stamp_of(now) != stamp_of(facts) and not has_grown:
                raise _Changed
        version.sources[sha256] = path
        return ProjectFile(
            name=name,
            sha256=sha256,
            size_bytes=facts.st_size,
            modified_ns=min(max(facts.st_mtime_ns, 0), 2**63 - 1),
            is_executable=bool(facts.st_mode & stat.S_IXUSR),
            is_kept=bool(self.is_kept(name)),
        )


class _Changed(Exception):
    pass


def _copy(source: Path, target: Path, size_bytes: int) -> str:
    digest = hashlib.sha256()
    with source.open("rb") as file, target.open("wb") as copy:
        while block := file.read(min(_BLOCK_BYTES, size_bytes - copy.tell())):
            digest.update(block)
            copy.write(block)
    return digest.hexdigest()


def _drop_displaced(version: Version, written: Listing) -> None:
    """An old file cannot stay where a new one has made a folder of it, or the other way round."""
    if gone := version.files.keys() - written.keys():
        folders = {str(folder) for name in written for folder in Path(name).parents}
        for name in gone:
            if name in folders or any(str(folder) in written for folder in Path(name).parents):
                del version.files[name], version.stamps[name]
