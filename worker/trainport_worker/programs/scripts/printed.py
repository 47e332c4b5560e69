"""Finds epochs, steps, losses and metrics in the lines that a script prints."""

import math
import re
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from trainport.reporting import MAX_EPOCH, MAX_STEP
from trainport_worker.runtime.errors import JobFailure

MAX_LINE_CHARACTERS = 2000
PATTERN_SECONDS = 0.25

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_EPOCH = re.compile(
    r"""(?<![\w/.-])(?:train(?:ing)?[_/])?epoch(?:\s|["':=#\[(]){0,24}"""
    r"(\d{1,7})((?:\.\d+)?e-\d{1,2}|\.\d+)?(?![\d%])"
    r"(?:\s{0,8}(?:/|of)\s{0,8}(\d{1,7})(?!\d))?"
)
_EPOCH_AND_STEP = re.compile(r"\[(\d{1,7}), {0,8}(\d{1,15})\] loss")
_WHOLE = r"(\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,15})"
# The likeliest to count the whole run come first.
_NAMED_COUNTS = [
    re.compile(
        rf"""(?<![\w/.-])(?:train(?:ing)?[_/])?(?:{words})(?:_idx|_num)?[\s"':=#\[(]{{1,16}}"""
        rf"{_WHOLE}(?![\w%]|\.\d)(?:\s{{0,8}}(?:/|of)\s{{0,8}}{_WHOLE})?"
    )
    for words in ("global[_ ]step", "step|iter|iteration|it|update|num_updates", "batch")
]
_BAR = re.compile(r"(^ {0,2}\d{1,3}%)?\|[^|]{0,400}\| {1,8}(\d{1,15})/(\d{1,15}) \[")
_SHARE = re.compile(
    r"\[ {0,8}(\d{1,15}) ?/ {0,8}(\d{1,15})(?=\]| \(\d)"
    r"|(?<![\d/.])(\d{1,15}) ?/ {0,8}(\d{1,15}) (?:batches|steps|\[|━)"
)
_TELLING = re.compile(r"epoch|loss|acc|lr|rate|norm|%\|")
"""The default rules find nothing in a line that has none of these."""
_CURSOR_UP = "\x1b[A"
_VALUE = re.compile(
    r"""(?<![\w/.-])(?P<name>(?:[a-z0-9]{1,16}[_/-]){0,2}(?:loss|acc|accuracy)(?:[_/][a-z]{1,16})?
        |lr|learning[_ ]rate|grad[_ ]norm)
    (?:["']?\s{0,8}[:=]\s{0,12}|\s{1,12}(?:is\s|of\s)?)["']?(?:tensor\(\[?|np\.float\d\d\()?
    (?P<number>[-+]?(?:\d{1,3}(?:,\d{3}){1,6}\.\d+|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan\b|inf\b))
    (?:/(?P<out_of>\d+)|\s?(?P<percent>%)(?!\|))?""",
    re.VERBOSE,
)
PART = re.compile(r"(?<![a-z])(train|val|eval|dev|test)(?:ing|id|idation|uation)?(?![a-z])")
_HEADING = re.compile(rf" *(?:final|{PART.pattern})[a-z ]{{0,16}}:\s*", re.IGNORECASE)
PREFIXES = {"train": "", "val": "val_", "eval": "val_", "dev": "val_", "test": "test_"}
FILLERS = {"avg", "average", "mean", "total", "epoch", "running", "step", "batch"}
_SUPERLATIVES = {"best", "lowest", "min", "previous"}
_RETROSPECT = re.compile(rf"\b(?:{'|'.join(_SUPERLATIVES)})[ _][a-z_ ]{{0,16}}$")
_SUMMARY = re.compile(r"\bfinal\b", re.IGNORECASE)
_WITHIN_EPOCH = re.compile(
    r"\b(?:step|batch|iter|iteration)\b[\s:=#\[]{0,12}\d|%\||\]\s?\[\s*\d+/"
    r"|\d/ {0,8}\d+ (?:\[|\(\d|━|batches)"
)


@dataclass(frozen=True)
class Count:
    """A line's counter of steps, batches or rows. It may begin anew in each epoch."""

    number: int
    total: int | None = None
    is_named: bool = False
    is_bar: bool = False
    is_bare_bar: bool = False
    """With no label, and under no other bar."""
    is_of_run: bool = False
    """It is known never to begin anew."""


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
    count: Count | None = None
    exact_epoch: float | None = None
    is_record: bool = False
    """It is a dict with a learning rate or a validation, as Hugging Face's Trainer prints them."""


def is_held_out(name: str) -> bool:
    return name.startswith(("val_", "test_"))


_NOTHING = Reading()


def read_line(line: str) -> Reading:
    """By the default rules alone."""
    line = line.lower()
    if "'train_runtime'" in line:  # Its `train_loss` is the mean over all epochs.
        return Reading()
    epoch = epochs = exact_epoch = count = None
    is_record = line.startswith("{'") and ("'learning_rate'" in line or "'eval_" in line)
    is_partial = bool(_WITHIN_EPOCH.search(line))
    if found := _EPOCH.search(line):
        if _looks_back(line, found):
            return Reading()
        exact_epoch = float(found[1] + (found[2] or ""))
        # Hugging Face's Trainer rounds the first steps of a long epoch down to 0.
        epoch = max(math.ceil(exact_epoch), int(is_record))
        epochs = int(found[3]) if found[3] else None
        is_partial |= epoch != exact_epoch
    elif found := _EPOCH_AND_STEP.match(line):
        epoch, is_partial, count = int(found[1]), True, Count(int(found[2]))
    if epoch and epoch > MAX_EPOCH:
        return Reading()
    values = _values(line)
    if count is None and (values or "%|" in line):
        count = _count(line)
    return Reading(epoch, epochs, values, is_partial, False, count, exact_epoch, is_record)


def _count(line: str) -> Count | None:
    if bar := _BAR.search(line):
        return Count(int(bar[2]), int(bar[3]), is_bar=True, is_bare_bar=bool(bar[1]))
    for pattern in _NAMED_COUNTS:
        if found := pattern.search(line):
            number, total = (int(text.replace(",", "")) for text in found.groups("0"))
            return Count(number, total or None, is_named=True)
    # Neither `epoch [3/10]` nor `accuracy: 98/100` counts steps.
    if shares := _SHARE.findall(_VALUE.sub("", _EPOCH.sub("", line))):
        number, total = map(int, filter(None, shares[-1]))
        return Count(number, total or None)
    return None


def _values(line: str) -> dict[str, float]:
    values: dict[str, float] = {}
    prefix, position = "", 0
    for found in _VALUE.finditer(line):
        # A word such as `val` holds for the rest of the line, as in `val loss 0.4 acc 0.9`.
        if parts := PART.findall(line, position, found.start()):
            prefix = PREFIXES[parts[-1]]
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
    if printed.endswith("norm") and printed.startswith("grad"):
        return "grad_norm"
    words = []
    for word in re.split("[_/-]", printed):
        if part := PART.fullmatch(word):
            prefix = PREFIXES[part[1]]
        elif word not in FILLERS:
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
        is_nested = line.endswith(_CURSOR_UP)
        line = _ESCAPE.sub("", line[:MAX_LINE_CHARACTERS])
        # A line such as `Test Error:` tells what the next one is about.
        headed = self._headings.pop(rank, "") + line
        if _HEADING.fullmatch(line):
            self._headings[rank] = f"{line} "
        if not (self._names or _TELLING.search(headed.lower())):
            return _NOTHING
        usual = read_line(headed)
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
        count = usual.count or (_count(line.lower()) if own else None)
        if "step" in self._names:
            number = own.get("step", -1)
            count = Count(int(number), is_named=True) if 0 <= number <= MAX_STEP else None
        elif count and is_nested:
            count = replace(count, is_bare_bar=False)
        known = usual.exact_epoch, usual.is_record
        return Reading(epoch, epochs, values | own, is_partial, is_summary, count, *known)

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
