"""Gives each printed line its step in the whole run, from whatever the script counts."""

from dataclasses import dataclass

from pydantic import BaseModel

from trainport_worker.programs.scripts.printed import Count, Reading, is_held_out


@dataclass(frozen=True)
class Entry:
    """Values for one step, from any source."""

    step: int
    values: dict[str, float]
    epoch: int = 0
    steps: int | None = None
    is_open: bool = False
    """The values may yet change, as a progress bar's do."""


class Tally(BaseModel):
    """Where one rank's counter stands. A round is a stretch, mostly an epoch, in which it rises."""

    step: int = 0
    offset: int = 0
    """The steps of the earlier rounds."""
    first: int | None = None
    last: int | None = None
    total: int | None = None
    round_length: int = 0
    epoch: int | None = None
    exact_epoch: float = 0
    counts_epochs_from_zero: bool | None = None

    def from_one(self, epoch: int) -> int:
        if self.counts_epochs_from_zero is None:
            self.counts_epochs_from_zero = epoch == 0
        return epoch + self.counts_epochs_from_zero


class Counter:
    """One rank's lines."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._has_begun = False
        self._heading: int | None = None
        self._has_bare_bar = False
        self._waiting: Reading | None = None
        self._given: set[str] = set()
        self._on_bar: dict[str, float] = {}

    def take(self, reading: Reading) -> Entry | None:
        self._heading = self._heading if reading.epoch is None else reading.epoch
        count = reading.count
        if count and count.is_bare_bar:
            self._has_bare_bar = True
            if waiting := self._waiting:
                self._waiting = None
                return self._enter(waiting, Count(count.number, count.total, is_of_run=True))
        if not reading.values.keys() - {"lr", "step"}:
            return None
        if reading.is_record and count is None and self._has_bare_bar:
            # Hugging Face's Trainer prints no step. Its bar may lag, but is drawn anew below.
            self._waiting = reading
            return None
        return self._enter(reading, count)

    def _enter(self, reading: Reading, count: Count | None) -> Entry | None:
        tally = self._tally
        values = {name: value for name, value in reading.values.items() if name != "step"}
        is_bar = bool(count and count.is_bar)
        if is_bar:  # It goes on showing the last validation.
            before, self._on_bar = self._on_bar, values
            values = {n: v for n, v in values.items() if not is_held_out(n) or before.get(n) != v}
        is_training = any(name != "lr" and not is_held_out(name) for name in values)
        if count and (is_training or self._is_of_training(count)):
            step = self._place(count)
        elif "loss" in values and tally.last is None and self._is_one_of_many(reading):
            step = self._number(reading)
        elif self._has_begun:
            step = tally.step
        else:
            return None
        if step != tally.step:
            self._given = set()
        tally.step, self._has_begun = step, True
        # A step's own loss is not replaced by its epoch's mean, nor anything by a closing line.
        values = {
            name: value
            for name, value in values.items()
            if name not in self._given or is_bar or (is_held_out(name) and not reading.is_summary)
        }
        self._given.update(values)
        is_whole_run = count and (count.is_of_run or (self._heading is None and not tally.offset))
        steps = tally.total if is_whole_run else None
        epoch = 0 if self._heading is None else tally.from_one(self._heading)
        return Entry(step, values, epoch, steps, is_bar) if values else None

    def _is_of_training(self, count: Count) -> bool:
        """A line about validation may count its own batches."""
        tally = self._tally
        if count.is_of_run:
            return True
        is_ahead = not self._has_begun or count.number >= (tally.last or 0)
        return count.is_named and is_ahead and count.total in (None, tally.total)

    def _place(self, count: Count) -> int:
        tally, epoch, number = self._tally, self._heading, count.number
        passed = 0 if epoch is None or tally.epoch is None else epoch - tally.epoch
        if count.is_of_run or tally.first is None or tally.last is None:
            pass
        elif not self._has_begun and passed <= 0:  # It has resumed, maybe from an earlier epoch.
            tally.offset = max(0, tally.offset + passed * tally.round_length)
        elif number <= tally.last if passed else number <= tally.first < tally.last:
            tally.round_length = max(tally.total or 0, tally.last + (number == 0))
            tally.offset += tally.round_length * max(1, passed)
        elif number < tally.last:  # Rows that are counted as batch times size fall at a short one.
            return tally.step + 1
        tally.first = number if tally.first is None else min(tally.first, number)
        tally.last, tally.total, tally.epoch = number, count.total or tally.total, epoch
        return tally.offset + number

    def _is_one_of_many(self, reading: Reading) -> bool:
        is_within_epoch = reading.is_partial or reading.is_record or self._heading is None
        return is_within_epoch and not reading.is_summary

    def _number(self, reading: Reading) -> int:
        """With no counter, the lines are counted. A fraction of epochs says where it resumed."""
        tally, step = self._tally, self._tally.step + 1
        if not self._has_begun and tally.exact_epoch and reading.exact_epoch:
            step = round(tally.step * min(2, reading.exact_epoch / tally.exact_epoch))
        tally.exact_epoch = reading.exact_epoch or 0
        return step
