"""Gathers all that a script has left behind, once its processes are gone.

The agent calls this, so that the files are kept however the script and its host have ended.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainport.files import sha256_of
from trainport.protocol import is_artifact_name
from trainport.script_files import UNFINISHED, FileSet, beside
from trainport_worker.programs.scripts.folders import (
    LEFT_OUT_FILE,
    OUTPUT,
    Listing,
    Omissions,
    entries,
    outputs,
)
from trainport_worker.programs.scripts.project import (
    ENDING_FILE,
    LEDGER_FILE,
    Ending,
    Project,
    Version,
    read_ledger,
)
from trainport_worker.programs.scripts.saves import is_log, save_of, unfinished_folders

_TICK_NS = 20 * 10**6  # A file's times lag behind the clock.


@dataclass(frozen=True)
class Results:
    files: FileSet
    sources: dict[str, Path]
    """By SHA-256."""
    warnings: list[tuple[str, str]]

    @property
    def is_empty(self) -> bool:
        return not self.files.outputs and self.files.project is None


def gather(scratch_dir: Path, node: int) -> Results:
    prefix, omissions, warnings = f"node{node}/" if node else "", Omissions(), []
    names = outputs(scratch_dir / OUTPUT, prefix, omissions)
    paths = {name: scratch_dir / OUTPUT / name for name in names}
    version, is_new = None, False
    if (scratch_dir / LEDGER_FILE).exists():  # Or else the script never started.
        project = Project(read_ledger(scratch_dir))
        version = _last_version(project, scratch_dir, omissions, prefix)
        root, is_new = project.ledger.root, version.files != project.ledger.files
        if strays := _strays(root):
            cause = "Only the project is kept, so bundle the folder above it and set script.workdir"
            omissions.add(cause, *strays)
        more = {UNFINISHED + name: root / name for name in version.held if project.is_kept(name)}
        if more:
            message = (
                f"{len(more):,} of the script's files, such as {version.held[0]!r}, may have been "
                f"cut short by its end. They are kept under {prefix}{UNFINISHED}, and a later "
                "attempt gets their last whole versions."
            )
            warnings.append(("output_unfinished", message))
        if node:  # Only the first machine's come back, so these are outputs like any other.
            new = [f.name for f in version.files.values() if f.sha256 in version.sources]
            more |= {name: root / name for name in new if project.is_kept(name)}
        for name, artifact in beside(paths, more).items():
            if is_artifact_name(prefix + artifact):
                paths[artifact] = more[name]
            else:
                omissions.add("Its name would have more than 200 characters", artifact)
    if text := omissions.in_full():
        with suppress(OSError):
            (scratch_dir / LEFT_OUT_FILE).write_text(text, encoding="utf-8")
            paths.setdefault(LEFT_OUT_FILE, scratch_dir / LEFT_OUT_FILE)
    full_list = prefix + LEFT_OUT_FILE if LEFT_OUT_FILE in paths else None
    warnings += [("output_skipped", message) for message in omissions.messages(full_list)]

    hashes = {name: sha256_of(path) for name, path in paths.items()}
    files = FileSet(
        outputs={prefix + name: sha256 for name, sha256 in hashes.items()},
        project=list(version.files.values()) if version and is_new and not node else None,
    )
    sources = {hashes[name]: path for name, path in paths.items()}
    return Results(files, sources | (version.sources if version else {}), warnings)


def _strays(root: Path) -> list[str]:
    found = []
    for path in sorted(root.parent.glob("*")):
        if path.is_dir() and path != root:
            found += [f"../{path.name}/{name}" for name, _ in entries(path)]
        elif path != root:
            found.append(f"../{path.name}")
    return found


def _last_version(
    project: Project, scratch_dir: Path, omissions: Omissions, prefix: str
) -> Version:
    ending = Ending()
    with suppress(OSError, ValueError):
        ending = Ending.model_validate_json((scratch_dir / ENDING_FILE).read_bytes())
    written = project.written(omissions, prefix)
    if ending.how == "succeeded":  # There will be no later attempt.
        kept = {name: facts for name, facts in written.items() if project.is_kept(name)}
        if written and not kept and project.ledger.keep:
            omissions.add("script.keep matches none of the script's files", *written)
        return project.version(kept, (), omissions, may_be_replacing=False)
    unfinished = _unfinished(project, written, ending)
    version = project.version(written, unfinished, omissions)
    project.add_position(version, ending.position, scratch_dir)
    return version


def _unfinished(project: Project, written: Listing, ending: Ending) -> set[str]:
    logs = {name for name in written if is_log(name) or ending.open_files.get(name)}
    cut = ending.open_files.keys() - logs
    if ending.how == "unknown":
        changed = set(project.changed(written)) - logs
        cut |= {name for name in changed if written[name].st_ctime_ns > ending.at_ns - _TICK_NS}
    at_ns = None if ending.how == "exited" else ending.at_ns
    return unfinished_folders(written, project.ledger.files, at_ns) | set(map(save_of, cut))
