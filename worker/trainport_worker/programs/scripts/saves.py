"""Tells from the outside which of a script's files belong together, and which are not finished."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from trainport_worker.programs.scripts.folders import Listing

QUIET_NS = 10**9
"""The files of one save follow each other faster than this."""
_SLOW_QUIET_NS = 60 * 10**9
_NUMBERED = re.compile(
    r"((?:.*?/)??(?:checkpoint|ckpt|(?:global_)?step|epoch|iter|iteration)[-_=]?\d+/)", re.I
)
_TRAINERS = re.compile(r"(.*/)?checkpoint-\d+/")
_TRAINERS_LAST_FILE = "trainer_state.json"
_LOG = re.compile(r"(\.(log|out|err|wandb)|\.tfevents\.[^/]*|log[^/]*\.(txt|csv|tsv|jsonl))$", re.I)


def save_of(name: str) -> str:
    """A numbered folder such as `out/checkpoint-500/` is one save. Any other file is its own."""
    found = _NUMBERED.match(name)
    return found[1] if found else name


def by_save(names: Iterable[str]) -> dict[str, list[str]]:
    saves = defaultdict(list)
    for name in names:
        saves[save_of(name)].append(name)
    return dict(saves)


def series_of(save: str) -> str:
    """The same for saves that differ only in their numbers."""
    return re.sub(r"[\d.]*\d", "0", save)


def is_log(name: str) -> bool:
    return _LOG.search(name) is not None


def open_for_writing(processes: Iterable[psutil.Process], folder: Path) -> dict[str, bool]:
    """The names of such files in the folder, and whether each is a log, which is never finished."""
    found = {}
    for process in processes:
        with suppress(psutil.Error):
            for file in process.open_files():
                if file.flags & os.O_ACCMODE and (path := Path(file.path)).is_relative_to(folder):
                    name = path.relative_to(folder).as_posix()
                    found[name] = bool(file.flags & os.O_APPEND) or is_log(name)
    return found


def unfinished_folders(files: Listing, earlier: Iterable[str], at_ns: int | None) -> set[str]:
    """The numbered folders that were still being filled at that time, or were never completed.

    `earlier` are the names in the last version, whose folders may be gone by now.
    """
    folders = _contents_of_folders(files)
    series: defaultdict[str, list[set[str]]] = defaultdict(list)
    for save, names in (*folders.items(), *_contents_of_folders(earlier).items()):
        series[series_of(save)].append(names)
    trainers = {key for key, each in series.items() if _TRAINERS_LAST_FILE in set().union(*each)}
    changed_ns = {
        save: max(files[save + name].st_mtime_ns for name in names)
        for save, names in folders.items()
    }
    newest = {series_of(save): save for save in sorted(folders, key=changed_ns.__getitem__)}

    def is_unfinished(save: str) -> bool:
        names, own_series = folders[save], series_of(save)
        if _TRAINERS_LAST_FILE in names:
            return False
        may_be_trainers = _TRAINERS.fullmatch(save) is not None
        if may_be_trainers and (own_series in trainers or "training_args.bin" in names):
            return True
        if at_ns is None:
            return False
        if newest[own_series] == save and any(names < others for others in series[own_series]):
            return True
        # A Trainer's first save cannot be told yet, and pauses while it gathers the weights.
        is_slow = may_be_trainers and any(name.endswith("config.json") for name in names)
        return 0 <= at_ns - changed_ns[save] < (_SLOW_QUIET_NS if is_slow else QUIET_NS)

    return set(filter(is_unfinished, folders))


def _contents_of_folders(names: Iterable[str]) -> dict[str, set[str]]:
    saves = by_save(name for name in names if not is_log(name))
    return {
        save: {name.removeprefix(save) for name in inside}
        for save, inside in saves.items()
        if save.endswith("/")
    }
