"""Lays out what a script reads: its own files, its inputs, and what earlier attempts saved.

All of it is the job's own copy, unless the worker cannot write to it anyway.
"""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from trainport.protocol import NamedFile
from trainport.refusal import suggest
from trainport.script_spec import is_meant_unpacked, kind_of_source
from trainport_worker.data.image_sets import fetch
from trainport_worker.programs.scripts.datasets import write_dataset
from trainport_worker.programs.scripts.folders import AROUND
from trainport_worker.programs.scripts.project import POSITION_FILE
from trainport_worker.runtime.bundles import Limits, is_archive, project_root, unpack
from trainport_worker.runtime.data_root import find_path
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import ScriptRequest

_SCRIPT_FILE = "script.py"
_MAX_FILES, _MAX_BYTES = 2_000_000, 200 * 2**30
_LARGE_BYTES = 2**30
_TICK_NS, _MOST_TICKS = 10**7, 100


def lay_out_project(request: ScriptRequest) -> tuple[Path, Path, list[str]]:
    """The project's root, the folder to run in, and the arguments that make Python run it."""
    script, folder = request.spec.script, request.scratch_dir.resolve() / AROUND / "project"
    workdir = script.workdir or os.curdir
    if not script.bundle:
        (folder / workdir).mkdir(parents=True)
        (folder / workdir / _SCRIPT_FILE).write_text(script.code or "", encoding="utf-8")
        return folder, folder / workdir, [_SCRIPT_FILE]
    unpack(request.files.bundles[script.bundle], folder)
    entry = script.entrypoint or ""
    is_file, stem = entry.endswith(".py"), entry.replace(".", "/")
    modules = [f"{home}{stem}{end}" for home in ("", "src/") for end in (".py", "/__main__.py")]

    def find_entry(root: Path) -> Path | None:
        names = [entry] if is_file else modules
        places = (home / name for home in (root / workdir, root) for name in names)
        return next(filter(Path.is_file, places), None) if (root / workdir).is_dir() else None

    root = project_root(folder, lambda root: find_entry(root) is not None)
    if not (root / workdir).is_dir():
        folders = [str(path.relative_to(root)) for path in sorted(root.rglob("*/"))]
        advice = suggest(workdir, folders) if folders else "Remove script.workdir."
        raise JobFailure("user_code", f"The bundle has no folder {workdir!r}. {advice}")
    if not (found := find_entry(root)):
        files = [str(path.relative_to(root)) for path in sorted(root.rglob("*.py"))]
        advice = suggest(entry, files) if files else "It has no Python file."
        raise JobFailure("user_code", f"The bundle has no entrypoint {entry!r}. {advice}")
    command = [f"./{os.path.relpath(found, root / workdir)}"] if is_file else ["-m", entry]
    return root, root / workdir, command


def lay_out_dataset(request: ScriptRequest) -> Path:
    named, upload = request.spec.dataset, request.files.dataset
    if named and named.name:
        for train in (True, False):
            fetch(named.name, request.datasets_dir, train=train)
        return request.datasets_dir
    if upload and upload.folder:
        return upload.folder
    folder = request.scratch_dir / "dataset"
    folder.mkdir()
    if upload:
        write_dataset(upload, folder)
    return folder


class Layout:
    """Each file takes the place of whatever the bundle or a shallower input has there."""

    def __init__(self, request: ScriptRequest, root: Path, say: Callable[[str], None]) -> None:
        assert request.files.script is not None
        self._request, self._files = request, request.files.script
        self.saved = self._files.project
        self._root = root
        self._say = say
        self._staging = request.scratch_dir / "input"
        self._uses = Counter(file.sha256 for file in self._files.project)

    def add_inputs(self) -> None:
        inputs = self._request.spec.script.inputs or {}
        for source in inputs.values():
            self._uses.update(file.sha256 for file in self._of_job(source).values())
        for place in sorted(inputs, key=lambda place: len(PurePosixPath(place).parts)):
            source, target = inputs[place], self._root / place
            match kind_of_source(source):
                case "file":
                    self._add_upload(place, source)
                case "dataset":
                    self._add_dataset(place, source)
                case "job":
                    for name, file in self._of_job(source).items():
                        inside = target / name if name else self._for_file(place, file.name)
                        self._add_content(file, inside)
                case "path":
                    self._add_shared(place, source)

    def restore(self) -> bytes | None:
        """Puts back what earlier attempts wrote, and returns the position that goes with it."""
        position, times = None, dict[PurePosixPath, int]()
        for file in self._files.project:
            if file.name == POSITION_FILE:
                position = (self._files.contents / file.sha256).read_bytes()
                continue
            self._add_content(file, path := self._root / file.name)
            path.chmod(0o755 if file.is_executable else 0o644)
            name = PurePosixPath(file.name)
            for each in (name, *name.parents[:-1]):
                times[each] = max(times.get(each, 0), file.modified_ns)
        self._set_times(times)
        return position

    def _set_times(self, times: dict[PurePosixPath, int]) -> None:
        """Scripts also find their newest checkpoint by `getctime`, which only the clock sets. So
        the oldest goes first, and the newest wait for its next tick."""
        ticks = sorted({ns // _TICK_NS for ns in times.values()})
        apart = set(ticks[1:][-_MOST_TICKS:])
        for name, ns in sorted(times.items(), key=lambda item: item[1]):
            if ns // _TICK_NS in apart:
                apart.remove(ns // _TICK_NS)
                time.sleep(_TICK_NS / 10**9)
            os.utime(self._root / name, ns=(ns, ns))

    def _of_job(self, source: str) -> dict[str, NamedFile]:
        """By their names below `source`, which is an empty one for a single file."""
        return {
            file.name[len(source) + 1 :]: file
            for file in self._files.inherited
            if f"{file.name}/".startswith(f"{source}/")
        }

    def _add_content(self, file: NamedFile, target: Path) -> None:
        self._uses[file.sha256] -= 1
        place = shutil.copyfile if self._uses[file.sha256] else os.replace
        place(self._files.contents / file.sha256, self._cleared(target))

    def _add_upload(self, place: str, file_id: str) -> None:
        path, name = self._request.files.bundles[file_id], self._files.upload_names[file_id]
        is_meant = is_meant_unpacked(place, name)
        if is_meant or (is_meant is None and is_archive(path)):
            limits = Limits(f"The input {place!r}", _MAX_FILES, _MAX_BYTES, "Use the --data-root.")
            unpack(path, self._staging, limits)
            self._move_in(self._root / place)
        else:
            shutil.copyfile(path, self._cleared(self._for_file(place, name)))

    def _add_dataset(self, place: str, dataset_id: str) -> None:
        dataset, target = self._files.datasets[dataset_id], self._root / place
        if dataset.folder:
            self._add_in_place(place, dataset.folder)
            return
        self._staging.mkdir()
        write_dataset(dataset, self._staging)
        if target.suffix and (table := self._staging / f"data{target.suffix}").exists():
            table.replace(self._cleared(target))
            shutil.rmtree(self._staging)
        else:
            self._move_in(target)

    def _add_shared(self, place: str, source: str) -> None:
        if (path := find_path(self._files.data_root, source)) is None:
            raise JobFailure(
                "dataset_unavailable",
                f"{source!r} is not under this worker's --data-root. Mount it, and resume the job.",
            )
        self._add_in_place(place, path)

    def _add_in_place(self, place: str, source: Path) -> None:
        from trainport.client.folders import Entry, walk  # Here, as it brings the whole client.

        target = self._root / place if source.is_dir() else self._for_file(place, source.name)
        script = self._request.spec.script
        # An earlier attempt may have had a copy, and written into it.
        others = [*(script.inputs or ()), *(file.name for file in self.saved)]
        others.append(f"{script.workdir or os.curdir}/{_SCRIPT_FILE}")
        may_link = not any(target in (self._root / other).parents for other in others)
        if may_link and os.statvfs(source).f_flag & os.ST_RDONLY:
            self._cleared(target).symlink_to(source)
            return
        assert self._files.data_root is not None
        data_root, skipped = self._files.data_root.resolve(), list[str]()

        def is_inside(name: str, _: bool) -> bool:
            if not (inside := Path(os.path.realpath(source / name)).is_relative_to(data_root)):
                skipped.append(f"{name!r}, a link that leads out of the data root")
            return inside

        files = (
            list(walk(source, is_inside, skipped)) if source.is_dir() else [Entry.of(source, "")]
        )
        size_bytes = sum(file.size for file in files)
        advice = "Mount the --data-root read-only, and it is read in place."
        if size_bytes > shutil.disk_usage(self._root).free:
            problem = f"A copy of the input {place!r}, {size_bytes:,} bytes, does not fit the disk."
            raise JobFailure("dataset_unavailable", f"{problem} {advice}")
        if size_bytes > _LARGE_BYTES:
            self._say(f"Copying {size_bytes / 2**30:,.1f} GiB to {place!r}. {advice}\n")
        if skipped:
            self._say(
                f"Left out {len(skipped):,} of the files of {place!r}, such as {skipped[0]}.\n"
            )
        for file in files:
            shutil.copyfile(file.path, copy := self._cleared(target / file.name))
            if file.is_executable:
                copy.chmod(0o755)

    def _for_file(self, place: str, name: str) -> Path:
        """As with `cp`, a file that is given a folder keeps its own name."""
        target, own = self._root / place, name.rpartition("/")[2]
        if place.endswith("/") or target.is_dir():
            return target / (own if own.strip(".") else "file")
        return target

    def _move_in(self, target: Path) -> None:
        def merge(source: Path, target: Path) -> None:
            if source.is_dir() and target.is_dir() and not target.is_symlink():
                for inner in list(source.iterdir()):
                    merge(inner, target / inner.name)
                source.rmdir()
            else:
                source.replace(self._cleared(target))

        merge(self._staging, target)

    def _cleared(self, target: Path) -> Path:
        """With its folders made and nothing in its place. Nothing is written through a link."""
        folder = self._root
        for part in target.relative_to(self._root).parts[:-1]:
            folder /= part
            if folder.is_symlink() or not folder.is_dir():
                folder.unlink(missing_ok=True)
                folder.mkdir()
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        target.unlink(missing_ok=True)
        return target
