"""Reads the TensorBoard event files that a script writes, as they grow."""

import math
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from trainport import event_files
from trainport.extras import is_installed
from trainport.reporting import MAX_EPOCH, MAX_NAME_CHARACTERS
from trainport_worker.programs.scripts.counters import Entry
from trainport_worker.programs.scripts.printed import FILLERS, PART, PREFIXES

MAX_FILES = MAX_TAGS = 1000
_RECORDS_AT_ONCE = 10_000
_SEARCH_SHARE_OF_TIME = 0.02
_ALIASES = {"acc": "accuracy", "learning_rate": "lr", "gradient_norm": "grad_norm"}
# Lightning's placeholder, and the timings and closing totals of Hugging Face's Trainer.
_NO_CURVE = re.compile(
    r"hp_metric|train/(?:total_flos|train_loss)"
    r"|(?:train/train_|eval/|test/)(?:runtime|samples_per_second|steps_per_second)"
)
_RATE_OF_OPTIMIZER = re.compile(r"lr-\w+")


class Tags(BaseModel):
    """What a later attempt must read in the same way."""

    names: dict[str, str] = {}
    counts_epochs_from_zero: bool | None = None


class EventFiles:
    """Those below `folder`. What they hold already is an earlier attempt's, or another job's."""

    def __init__(self, folder: Path, tags: Tags, warn: Callable[[str, str], None]) -> None:
        self._folder = folder
        self._tags = tags
        self._warn = warn
        self._offsets = dict(self._search())
        self._growing: set[Path] = set()
        self._damaged: set[Path] = set()
        self._next_search = 0.0
        self._has_more = False
        self._writers: dict[str, tuple[Path, int]] = {}
        """For each name, the file that gave it last, and its highest step."""
        self._epoch = 0

    def read(self, *, search: bool = False) -> tuple[list[Entry], bool]:
        """Some of what is new, and whether more is waiting. It blocks."""
        if search or time.monotonic() >= self._next_search:
            self._look_for_new_files()
        self._has_more = False
        scalars = [(p, s) for p in sorted(self._growing - self._damaged) for s in self._read(p)]
        scalars.sort(key=lambda each: each[1].seconds)
        entries = (self._enter(path, scalar) for path, scalar in scalars)
        return list(filter(None, entries)), self._has_more

    def _search(self) -> Iterator[tuple[Path, int]]:
        for parent, _, names in os.walk(self._folder):
            for path in (Path(parent, name) for name in names if event_files.NAME_PART in name):
                with suppress(OSError):
                    if stat.S_ISREG((facts := path.lstat()).st_mode):
                        yield path, facts.st_size

    def _look_for_new_files(self) -> None:
        began = time.monotonic()
        grown = (path for path, size in self._search() if size > self._offsets.get(path, 0))
        found = set(islice(grown, MAX_FILES))
        self._next_search = began + (time.monotonic() - began) / _SEARCH_SHARE_OF_TIME
        if found and not is_installed("tensorboard"):
            self._next_search = math.inf
            self._offsets |= dict.fromkeys(found, sys.maxsize)
            message = f"For curves from the script's event files, run {event_files.INSTALL} on "
            self._warn("event_files_unread", message + "the worker.")
        elif len(self._growing) + len(found) <= MAX_FILES:
            self._growing |= found
        else:
            self._growing = found

    def _read(self, path: Path) -> list[event_files.Scalar]:
        found = []
        records = event_files.read(path, self._offsets.get(path, 0))
        try:
            for number, (scalars, offset) in enumerate(records, 1):
                found += scalars
                self._offsets[path] = offset
                if number * len(self._growing) >= _RECORDS_AT_ONCE:
                    self._has_more = True
                    break
        except OSError:  # The script has removed it.
            self._growing.remove(path)
        except Exception as error:  # No curve is worth the job.
            self._damaged.add(path)
            message = f"The rest of the event file {path.name[:200]!a} is not read: {error!a:.200}."
            self._warn("event_files_unread", message)
        return found

    def _enter(self, path: Path, scalar: event_files.Scalar) -> Entry | None:
        name = self._name(_with_folder(scalar.tag, path.parent.name))
        if name is None:
            return None
        # Each rank may write a file of its own, and a script may copy one.
        writer, highest = self._writers.get(name, (path, -1))
        if writer != path and scalar.step <= highest:
            return None
        self._writers[name] = path, max(highest, scalar.step)
        if name == "epoch":
            self._note_epoch(scalar.value)
        values = {} if name == "epoch" else {name: _as_written(scalar.value)}
        return Entry(scalar.step, values, self._epoch)

    def _name(self, tag: str) -> str | None:
        """Of two tags that would get one name, such as `loss_step` and `loss_epoch`, the second
        keeps its own."""
        names = self._tags.names
        if tag not in names and len(names) < MAX_TAGS and not _NO_CURVE.fullmatch(tag):
            own = "".join(filter(str.isprintable, tag))[:MAX_NAME_CHARACTERS]
            choices = _usual_name(own), own, f"{own[: MAX_NAME_CHARACTERS - 5]}_{len(names)}"
            names[tag] = next((n for n in choices if n and n not in names.values()), choices[-1])
        return names.get(tag)

    def _note_epoch(self, value: float) -> None:
        """Lightning counts whole epochs from 0, and the Trainer the fraction that is done."""
        if not 0 <= value <= MAX_EPOCH:
            return
        if self._tags.counts_epochs_from_zero is None or not value.is_integer():
            self._tags.counts_epochs_from_zero = value == 0
        self._epoch = math.ceil(value) + self._tags.counts_epochs_from_zero


def _with_folder(tag: str, folder: str) -> str:
    """`add_scalars` gives each series a folder, and some scripts do so for their validation."""
    if folder.startswith(stem := tag.replace("/", "_") + "_"):
        return f"{tag}/{folder.removeprefix(stem)}"
    is_a_part = PART.fullmatch(folder.lower()) and not PART.search(tag.lower())
    return f"{folder}/{tag}" if is_a_part and not folder.lower().startswith("train") else tag


def _usual_name(tag: str) -> str:
    """`Loss/train` is `loss`, and `eval/acc` is `val_accuracy`."""
    if _RATE_OF_OPTIMIZER.fullmatch(tag):
        return "lr"
    prefix, words = "", []
    for word in filter(None, re.split(r"[\s_/-]", tag.lower())):
        if part := PART.fullmatch(word):
            prefix = PREFIXES[part[1]]
        else:
            words.append(word)
    telling = "_".join(word for word in words if word not in FILLERS)
    name = telling if telling in ("loss", "acc", "accuracy") else "_".join(words)
    return (prefix + _ALIASES.get(name, name))[:MAX_NAME_CHARACTERS] if name else ""


def _as_written(value: float) -> float:
    """A file holds float32, in which 0.1 would come back as 0.10000000149."""
    return float(f"{value:.7g}")
