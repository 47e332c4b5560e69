"""Makes one record for each epoch out of what a script's ranks print and report."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from pydantic import BaseModel

from trainport.protocol import EpochEnded
from trainport.resources import Epoch, Progress
from trainport_worker.programs.scripts.printed import Reading
from trainport_worker.programs.scripts.steps import CurvePosition

MAX_VALUES = 100
SETTLE_SECONDS = 1.0
_NO_NEWS = {"lr", "step"}


class Position(BaseModel):
    """How far the script has come. It travels with a checkpoint to the next attempt."""

    epoch: int = 0
    epochs: int = 0
    counts_from_zero: bool | None = None
    curve: CurvePosition = CurvePosition()

    @property
    def progress(self) -> Progress:
        curve = self.curve
        epoch = max(self.epoch, curve.epoch)
        epochs = self.epochs and max(self.epochs, epoch)
        steps = curve.steps and max(curve.steps, curve.step)
        return Progress(epoch=epoch, epochs=epochs, step=curve.step, steps=steps, loss=curve.loss)


@dataclass
class _Draft:
    number: int
    began: float
    changed: float = 0.0
    whole: dict[str, float] = field(default_factory=dict)
    partial: dict[str, float] = field(default_factory=dict)
    is_partial: bool = False
    sent: dict[str, float] = field(default_factory=dict)


class Epochs:
    """Only one source counts: reports before printed lines, and then the lowest rank."""

    def __init__(
        self,
        position: Position,
        send: Callable[[EpochEnded], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.position = position
        self._send = send
        self._clock = clock
        self._started = clock()
        self._source: tuple[bool, int] | None = None
        self._headings: dict[int, int] = {}
        self._draft: _Draft | None = None

    def take(self, rank: int, reading: Reading, *, is_printed: bool = True) -> None:
        if is_printed and "grad_norm" in reading.values:  # One step's says little of an epoch.
            values = {name: v for name, v in reading.values.items() if name != "grad_norm"}
            reading = replace(reading, values=values)
        if reading.epoch is not None:
            self._headings[rank] = reading.epoch
        self.position.epochs = reading.epochs or self.position.epochs
        source = (is_printed, rank)
        has_news = bool(reading.values.keys() - _NO_NEWS)
        if has_news and rank in self._headings and (self._source is None or source < self._source):
            self._source, self._draft = source, None
        if source != self._source or not reading.values:
            return
        if self.position.counts_from_zero is None:
            self.position.counts_from_zero = self._headings[rank] == 0
        draft = self._draft_for(self._headings[rank] + self.position.counts_from_zero)
        values = draft.partial if reading.is_partial else draft.whole
        for name, value in reading.values.items():
            if reading.is_summary and (name in draft.whole or name in draft.partial):
                continue
            if name in values or len(values) < MAX_VALUES:
                values[name] = value
        draft.changed = self._clock()
        draft.is_partial = reading.is_partial if has_news else draft.is_partial

    def send_if_settled(self) -> None:
        """A line about validation, or that of a lower rank, often follows at once."""
        if self._draft and self._clock() - self._draft.changed >= SETTLE_SECONDS:
            self.send_if_whole()

    def send_if_whole(self) -> None:
        if self._draft and not self._draft.is_partial:
            self.send()

    def send(self) -> None:
        draft = self._draft
        if draft is None or draft.number == 0:
            return
        values = draft.partial | draft.whole
        if values == draft.sent or values.keys() <= _NO_NEWS:
            return
        draft.sent = values
        self.position.epoch = draft.number
        if self.position.epochs:
            self.position.epochs = max(self.position.epochs, draft.number)
        record = _record(draft.number, dict(values), draft.changed - draft.began)
        self._send(EpochEnded(epoch=record, progress=self.position.progress))

    def _draft_for(self, number: int) -> _Draft:
        if self._draft is None or self._draft.number != number:
            self.send()
            self._draft = _Draft(number, self._draft.changed if self._draft else self._started)
        return self._draft


def _record(number: int, values: dict[str, float], seconds: float) -> Epoch:
    def count(name: str) -> int | None:
        value = values.pop(name, math.nan)
        return int(value) if 0 <= value < 2**53 else None

    samples = count("samples")
    return Epoch(
        epoch=number,
        loss=values.pop("loss", None),
        val_loss=values.pop("val_loss", None),
        lr=values.pop("lr", None),
        samples=samples,
        val_samples=count("val_samples"),
        seconds=seconds,
        samples_per_second=samples / seconds if samples and seconds else None,
        metrics=values,
    )
