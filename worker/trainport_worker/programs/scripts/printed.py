"""Finds epochs, losses and metrics in the lines that a script prints."""

import math
import re
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from trainport.reporting import MAX_EPOCH
from trainport_worker.runtime.errors import JobFailure

MAX_LINE_CHARACTERS = 2000
PATTERN_SECONDS = 0.25

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_EPOCH = re.compile(
    r"""(?<![\w/.-])(?:train(?:ing)?[_/])?epoch(?:\s|["':=#\[(]){0,24}(\d{1,7})(\.\d+)?(?!\d)"""
    r"(?:\s{0,8}(?:/|of)\s{0,8}(\d{1,7})(?!\d))?"
)
_EPOCH_AND_STEP = re.compile(r"\[(\d{1,7}), {0,8}\d+\] loss")
_VALUE = re.compile(
    r"""(?<![\w/.-])(?P<name>(?:[a-z0-9]{1,16}[_/-]){0,2}(?:loss|acc|accuracy)(?:[_/][a-z]{1,16})?
        |lr|learning[_ ]rate)
    (?:["']?\s{0,8}[:=]\s{0,12}|\s{1,12}(?:is\s|of\s)?)["']?(?:tensor\(\[?|np\.float\d\d\()?
    (?P<number>[-+]?(?:\d{1,3}(?:,\d{3}){1,6}\.\d+|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan\b|inf\b))
    (?:/(?P<out_of>\d+)|\s?(?P<percent>%)(?!\|))?""",
    re.VERBOSE,
)
_PART = re.compile(r"(?<![a-z])(train|val|eval|dev|test)(?:ing|id|idation|uation)?(?![a-z])")
_HEADING = re.compile(rf" *(?:final|{_PART.pattern})[a-z ]{{0,16}}:\s*", re.IGNORECASE)
_PREFIXES = {"train": "", "val": "val_", "eval": "val_", "dev": "val_", "test": "test_"}
_FILLERS = {"avg", "average", "mean", "total", "epoch", "running", "step", "batch"}
_SUPERLATIVES = {"best", "lowest", "min", "previous"}
_RETROSPECT = re.compile(rf"\b(?:{'|'.join(_SUPERLATIVES)})[ _][a-z_ ]{{0,16}}$")
_SUMMARY = re.compile(r"\bfinal\b", re.IGNORECASE)
_WITHIN_EPOCH = re.compile(
    r"\b(?:step|batch|iter|iteration)\b[\s:=#\[]{0,12}\d|%\||\]\s?\[\s*\d+/|\d+/\d+ (?:\[|\(\d|━)"
)


@dataclass(frozen=True)
class Reading:
    """What one line, or one call of `trainport.report`, says."""

    epoch: int | None = None
    epochs: int | None = None
    values: dict[str, float] = field(default_factory=dict)
    is_partial: bool = False
    """It tells of a step, and more of its epoch is to come."""
    is_summary: bool = False
    """It sums up the run. It adds to the last epoch, and changes nothing that is known of it."""


def read_line(line: str) -> Reading:
    """By the default rules alone."""
    line = line.lower()
    if "'train_runtime'" in line:  # Its `train_loss` is the mean over all epochs.
        return Reading()
    epoch = epochs = None
    is_partial = bool(_WITHIN_EPOCH.search(line))
    if found := _EPOCH.search(line):
        if _looks_back(line, found):
            return Reading()
        # Hugging Face's Trainer rounds the first steps of a long epoch down to 0.0.
        is_start = found[0].endswith(" 0.0") and "'learning_rate'" in line
        fraction = is_start or bool((found[2] or "").strip(".0"))
        epoch, epochs = int(found[1]) + fraction, int(found[3]) if found[3] else None
        is_partial |= fraction
    elif found := _EPOCH_AND_STEP.match(line):
        epoch, is_partial = int(found[1]), True
    if epoch and epoch > MAX_EPOCH:
        return Reading()
    return Reading(epoch, epochs, _values(line), is_partial)


def _values(line: str) -> dict[str, float]:
    values: dict[str, float] = {}
    prefix, position = "", 0
    for found in _VALUE.finditer(line):
        # A word such as `val` holds for the rest of the line, as in `val loss 0.4 acc 0.9`.
        if parts := _PART.findall(line, position, found.start()):
            prefix = _PREFIXES[parts[-1]]
        position = found.end()
        number = float(found["number"].replace(",", "")) / (100 if found["percent"] else 1)
        if found["out_of"] and "acc" in found["name"]:
            number /= float(found["out_of"]) or math.nan
        name = _name(found["name"], prefix)
        if name in values:  # As in `val loss 0.5, loss 0.4`.
            name = _name(found["name"], prefix := "")
        if not (_looks_back(line, found) or _SUPERLATIVES.intersection(name.split("_"))):
            values.setdefault(name, number)
    return values


def _name(printed: str, prefix: str) -> str:
    if printed == "lr" or printed.endswith("rate"):
        return "lr"
    words = []
    for word in re.split("[_/-]", printed):
        if part := _PART.fullmatch(word):
            prefix = _PREFIXES[part[1]]
        elif word not in _FILLERS:
            words.append("accuracy" if word == "acc" else word)
    return prefix + "_".join(words)


def _looks_back(line: str, found: re.Match[str]) -> bool:
    return bool(_RETROSPECT.search(line, max(0, found.start() - 32), found.start()))


class _TooSlow(Exception):
    pass


class LineReader:
    """The defaults, and the job's own patterns over them. For the main thread, as `re` can only be
    interrupted by a signal."""

    def __init__(self, patterns: Mapping[str, str], warn: Callable[[str, str], None]) -> None:
        self._names = set(patterns)
        self._patterns = {name: _compile(name, pattern) for name, pattern in patterns.items()}
        self._warn = warn
        self._headings: dict[int, str] = {}

    def read(self, line: str, rank: int = 0) -> Reading:
        line = _ESCAPE.sub("", line[:MAX_LINE_CHARACTERS])
        # A line such as `Test Error:` tells what the next one is about.
        headed = self._headings.pop(rank, "") + line
        usual = read_line(headed)
        if _HEADING.fullmatch(line):
            self._headings[rank] = f"{line} "
        own: dict[str, float] = {}
        for name in list(self._patterns):
            with suppress(ValueError):
                own[name] = float(self._search(name, line))
        epoch, epochs = usual.epoch, usual.epochs
        if "epoch" in self._names:
            number = own.pop("epoch", -1)
            epoch, epochs = math.ceil(number) if 0 <= number <= MAX_EPOCH else None, None
        values = {name: value for name, value in usual.values.items() if name not in self._names}
        is_partial = usual.is_partial and "epoch" not in self._names
        is_summary = epoch is None and not own and bool(_SUMMARY.search(headed))
        return Reading(epoch, epochs, values | own, is_partial, is_summary)

    def _search(self, name: str, line: str) -> str:
        signal.signal(signal.SIGVTALRM, _interrupt)
        try:
            # The process's own time, so that a busy machine makes no pattern look slow.
            signal.setitimer(signal.ITIMER_VIRTUAL, PATTERN_SECONDS)
            found = self._patterns[name].search(line)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except _TooSlow:
            del self._patterns[name]
            self._warn(
                "slow_pattern",
                f"The pattern for {name!r} took more than {PATTERN_SECONDS} s on one line, and is "
                "no longer used. Avoid repeats within repeats, such as (a+)+.",
            )
            return ""
        return (found and found[1]) or ""


def _interrupt(*_: object) -> None:
    raise _TooSlow


def _compile(name: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise JobFailure("user_code", f"Fix script.metric_patterns.{name}: {error}.") from None
