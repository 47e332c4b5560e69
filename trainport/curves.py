"""A job's curves as other tools take them: named series, each step once, followed as they grow."""

import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple, Protocol

from trainport.events import Event
from trainport.resources import Epoch, StepPoint

BY_EPOCH = "epoch/"
_TIMINGS = ("seconds", "samples_per_second", "tokens_per_second")
_WHOLE_SECONDS, _WHOLE_SHARE_OF_TIME = 10, 0.02


class Sample(NamedTuple):
    value: float
    seconds: float
    """Since 1970. It is the same whenever it is read, so that a repeat is known as one."""


Series = dict[str, dict[int, Sample]]
"""By name, and then by step or epoch, in order."""


class Records(Protocol):
    def steps(self, after: int | None) -> Iterable[StepPoint]: ...
    def epochs(self, after: int) -> Iterable[Epoch]: ...
    def events(self, after: int) -> Iterable[Event]: ...


class Curves:
    def __init__(self, records: Records, began: datetime, *, is_script: bool) -> None:
        self._records = records
        self._is_script = is_script
        self._began = began.timestamp()
        self._last_event = 0
        self._progress: list[tuple[int, float]] = []
        self._epoch_ends: dict[int, float] = {}
        self._last_step: int | None = None
        self._last_epoch = self._epoch_of_last_step = 0
        self._whole_due = 0.0
        self._ends: Series = {}
        """What the last point and the last epoch held."""

    def whole(self) -> Series:
        self._last_step, self._last_epoch, self._epoch_of_last_step = None, 0, 0
        began = time.monotonic()
        series = self._read()
        pause = max(_WHOLE_SECONDS, (time.monotonic() - began) / _WHOLE_SHARE_OF_TIME)
        self._whole_due = began + pause
        return series

    def latest(self) -> Series | None:
        """At least from the ends of the last reading on. None if those are void or have changed."""
        ends = self._ends
        # A script may log one series by step and another by epoch, far behind the last point.
        is_due = self._is_script and time.monotonic() >= self._whole_due
        found = self.whole() if is_due else self._read()
        return found if is_within(ends, found) else None

    def without_open_epoch(self, series: Series) -> Series:
        """A script that is stopped in mid-epoch tells that epoch anew when it goes on."""
        if not (self._is_script and 0 < self._epoch_of_last_step <= self._last_epoch):
            return series
        return {
            name: {
                number: sample
                for number, sample in samples.items()
                if number != self._last_epoch or not name.startswith(BY_EPOCH)
            }
            for name, samples in series.items()
        }

    def _read(self) -> Series:
        points = list(self._records.steps(self._last_step - 1 if self._last_step else None))
        epochs = list(self._records.epochs(max(0, self._last_epoch - 1)))
        self._note_times()  # Last, so that it knows every event that came before those.
        if points:
            self._last_step, self._epoch_of_last_step = points[-1].step, points[-1].epoch
        self._last_epoch = epochs[-1].epoch if epochs else self._last_epoch
        self._ends = self._series(points[-1:], epochs[-1:])
        return self._series(points, epochs)

    def _note_times(self) -> None:
        for event in self._records.events(self._last_event):
            self._last_event, seconds = event.id, event.created_at.timestamp()
            if event.type == "epoch":
                self._epoch_ends[event.data.epoch] = seconds
            elif event.type == "status" and event.data.status == "running" and event.attempt == 1:
                self._began = seconds
            elif event.type == "progress":
                del self._progress[bisect_left(self._progress, (event.data.step,)) :]
                self._progress.append((event.data.step, seconds))

    def _series(self, points: list[StepPoint], epochs: list[Epoch]) -> Series:
        series: Series = defaultdict(dict)
        for point in points:
            # A point has no time of its own, so it takes that of the last event before it.
            earlier = bisect_left(self._progress, (point.step,))
            seconds = max(
                self._progress[earlier - 1][1] if earlier else self._began,
                self._epoch_ends.get(point.epoch - 1, 0),
            )
            for name, value in self._measures(point, "grad_norm"):
                own = f"step/{name}" if name.startswith(BY_EPOCH) else name
                series[own][point.step] = Sample(value, seconds)
        for epoch in epochs:
            seconds = self._epoch_ends.get(epoch.epoch, self._began)
            # A script's epoch gets longer with each line that it adds.
            for name, value in self._measures(epoch, *() if self._is_script else _TIMINGS):
                series[BY_EPOCH + name][epoch.epoch] = Sample(value, seconds)
        return dict(series)

    def _measures(self, record: Epoch | StepPoint, *more: str) -> Iterator[tuple[str, float]]:
        """Null is NaN where it cannot mean that nothing was measured."""
        for name in ("loss", "val_loss", "lr", *more):
            if (value := getattr(record, name)) is not None:
                yield name, value
            elif name == "loss" and not self._is_script:
                yield name, math.nan
        for name, value in record.metrics.items():
            yield name, math.nan if value is None else value


def is_within(held: Series, wanted: Series) -> bool:
    """Whether `wanted` has all of `held`, as nearly as float32 can tell."""
    return all(
        step in wanted.get(name, ()) and _is_same(sample.value, wanted[name][step].value)
        for name, samples in held.items()
        for step, sample in samples.items()
    )


def ends_of(series: Series) -> dict[str, int]:
    return {name: max(samples) for name, samples in series.items() if samples}


def beyond(ends: dict[str, int], series: Series) -> Series:
    later = {
        name: {step: sample for step, sample in samples.items() if step > ends.get(name, -1)}
        for name, samples in series.items()
    }
    return {name: samples for name, samples in later.items() if samples}


def up_to(ends: dict[str, int], series: Series) -> Series:
    return {
        name: {step: sample for step, sample in samples.items() if step <= ends.get(name, -1)}
        for name, samples in series.items()
    }


def _is_same(first: float, second: float) -> bool:
    both_nan = math.isnan(first) and math.isnan(second)
    return both_nan or math.isclose(first, second, rel_tol=2e-7, abs_tol=1e-37)
