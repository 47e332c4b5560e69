"""Makes one curve by step out of what a script reports, logs to event files and prints."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from trainport.protocol import Progressed, Stepped, Warned
from trainport.reporting import MAX_STEP
from trainport.resources import JobWarning, Progress, StepPoint
from trainport_worker.programs.scripts.counters import Counter, Entry, Tally
from trainport_worker.programs.scripts.logged import Tags
from trainport_worker.programs.scripts.printed import Reading, is_held_out

MAX_METRICS = 100
BURST_POINTS, POINTS_A_SECOND = 10_000, 5
SETTLE_SECONDS = 0.5
_RESERVE_FOR_VALIDATIONS = 1000
_MOST_UNHEARD = 1000
_FIELDS = ("loss", "lr", "grad_norm", "val_loss")
_PROGRESS_SECONDS, _PROGRESS_SHARE_OF_AGE, _LONGEST_SECONDS = 0.5, 1 / 60, 10.0

Kind = Literal["reported", "logged", "printed"]
Source = tuple[Kind, int]
"""With the rank."""
# Each kind, and whether it has given a training loss. The first outranks the others.
_PRECEDENCE = [
    ("reported", True),
    ("reported", False),
    ("logged", True),
    ("printed", True),
    ("logged", False),
    ("printed", False),
]


class CurvePosition(BaseModel):
    """How far the curve has come, and what a later attempt needs to go on with it."""

    leader: tuple[Kind, bool] | None = None
    step: int = 0
    steps: int | None = None
    epoch: int = 0
    loss: float | None = None
    tallies: dict[int, Tally] = {}
    tags: Tags = Tags()


@dataclass
class _Draft:
    step: int
    epoch: int = 0
    values: dict[str, float] = field(default_factory=dict)
    skipped_losses: tuple[float, int] = (0.0, 0)
    """The sum and the number of those before it that got no point."""
    changed: float = 0.0
    is_open: bool = False
    is_sent: bool = False


class Steps:
    def __init__(
        self,
        position: CurvePosition,
        progress: Callable[[], Progress],
        send: Callable[[BaseModel], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._position = position
        self._progress = progress
        self._send = send
        self._clock = clock
        self._is_resumed = position.leader is not None
        self._counters: dict[int, Counter] = {}
        self._with_loss: set[Source] = set()
        self._unheard: defaultdict[Source, deque[Entry]] = defaultdict(
            lambda: deque(maxlen=_MOST_UNHEARD)
        )
        self._source: Source | None = None
        self._draft: _Draft | None = None
        self._metrics: set[str] = set()
        self._has_warned = self._has_news = False
        self._voids_after: int | None = None
        self._began: tuple[int, float] | None = None
        """This attempt's first step of training, and when it was sent."""
        self._room = float(BURST_POINTS)
        self._started = self._refilled = clock()
        self._progressed = -math.inf

    def take_line(self, rank: int, reading: Reading) -> None:
        if rank not in self._counters:
            self._counters[rank] = Counter(self._tally(rank))
        if entry := self._counters[rank].take(reading):
            self.take(("printed", rank), entry)

    def take_report(self, rank: int, reading: Reading) -> None:
        values = {name: value for name, value in reading.values.items() if name != "step"}
        if reading.count is None or not values:
            return
        epoch = 0 if reading.epoch is None else self._tally(rank).from_one(reading.epoch)
        entry = Entry(reading.count.number, values, epoch, reading.count.total)
        self.take(("reported", rank), entry)

    def take(self, source: Source, entry: Entry) -> None:
        if not 0 <= entry.step <= MAX_STEP:
            return
        if any(map(_is_training_loss, entry.values)):
            self._with_loss.add(source)
        unheard = self._unheard[source]
        unheard.append(entry)
        if self._leads(source):
            while unheard:
                self._add(unheard.popleft())

    def send_if_settled(self) -> None:
        """The values of one step come one by one."""
        now, draft = self._clock(), self._draft
        is_settled = draft and not draft.is_open and now - draft.changed >= SETTLE_SECONDS
        if is_settled and self._has_room():
            self._send_draft()
        pause = max((now - self._started) * _PROGRESS_SHARE_OF_AGE, _PROGRESS_SECONDS)
        if now - self._progressed >= min(pause, _LONGEST_SECONDS):
            self._send_progress()

    def send(self) -> None:
        self._send_draft()
        self._send_progress()

    def _tally(self, rank: int) -> Tally:
        return self._position.tallies.setdefault(rank, Tally())

    def _leads(self, source: Source) -> bool:
        """Only one source counts: by `_PRECEDENCE`, and then the lowest rank."""
        position, (kind, rank) = self._position, source
        standing = kind, source in self._with_loss
        if source != self._source:
            if position.leader:
                leading = _PRECEDENCE.index(position.leader)
                leading_rank = self._source[1] if self._source else math.inf
                if (_PRECEDENCE.index(standing), rank) >= (leading, leading_rank):
                    return False
            if self._source and not self._is_resumed:
                self._voids_after = -1
            elif self._began:
                self._voids_after = self._began[0] - 1
            self._source, self._draft, self._began = source, None, None
            self._metrics.clear()
            position.step, position.loss = position.step if self._is_resumed else 0, None
        position.leader = standing
        return True

    def _add(self, entry: Entry) -> None:
        draft = self._draft
        if draft is None or draft.step != entry.step:
            draft = self._draft = self._next_draft(draft, entry.step)
        for name, value in entry.values.items():
            if self._admits(name) and draft.values.get(name) != value:
                draft.values[name], draft.is_sent = value, False
        draft.epoch = entry.epoch or draft.epoch
        draft.changed, draft.is_open = self._clock(), entry.is_open
        self._position.steps = entry.steps or self._position.steps

    def _next_draft(self, last: _Draft | None, step: int) -> _Draft:
        """Without room for a point, its values go into the next one."""
        if last is None or last.is_sent:
            return _Draft(step)
        is_special = step < last.step or any(map(is_held_out, last.values))
        if self._has_room(_RESERVE_FOR_VALIDATIONS if is_special else 0):
            self._send_draft()
            return _Draft(step)
        total, number = last.skipped_losses
        if "loss" in last.values:
            total, number = total + last.values.pop("loss"), number + 1
        return _Draft(step, last.epoch, last.values, (total, number))

    def _admits(self, name: str) -> bool:
        if name in _FIELDS or name in self._metrics:
            return True
        if len(self._metrics) < MAX_METRICS:
            self._metrics.add(name)
            return True
        if not self._has_warned:
            self._has_warned = True
            message = f"The curve keeps its first {MAX_METRICS} metrics, and not {name!r}."
            self._send(Warned(warning=JobWarning(code="too_many_metrics", message=message)))
        return False

    def _has_room(self, reserve: int = 0) -> bool:
        now = self._clock()
        self._room = min(self._room + (now - self._refilled) * POINTS_A_SECOND, BURST_POINTS)
        self._refilled = now
        return self._room + reserve >= 1

    def _send_draft(self) -> None:
        draft, position = self._draft, self._position
        if draft is None or draft.is_sent:
            return
        values, (total, number) = dict(draft.values), draft.skipped_losses
        if number:
            values["loss"] = (total + values.get("loss", 0)) / (number + ("loss" in values))
        if not values:
            return
        is_training = self._source not in self._with_loss or any(map(_is_training_loss, values))
        if self._began is None and is_training:
            # Only now is it known where the script went on. What lay beyond will come again.
            self._began, position.step = (draft.step, self._clock()), draft.step
            if self._voids_after is None:
                self._voids_after = draft.step
        fields = {name: values.pop(name, None) for name in _FIELDS}
        point = StepPoint(step=draft.step, epoch=draft.epoch, metrics=dict(values), **fields)
        self._send(Stepped(point=point, voids_after=self._voids_after))
        self._room -= 1
        self._voids_after, self._has_news, draft.is_sent = None, True, True
        if point.step >= position.step:
            position.step, position.epoch = point.step, point.epoch
            position.loss = point.loss if "loss" in draft.values else position.loss

    def _send_progress(self) -> None:
        if not self._has_news:
            return
        self._has_news, self._progressed = False, self._clock()
        progress = self._progress()
        if self._began and progress.steps and (taken := progress.step - self._began[0]) > 0:
            left = (progress.steps - progress.step) * (self._progressed - self._began[1]) / taken
            progress = progress.model_copy(update={"eta_seconds": round(left, 1)})
        self._send(Progressed(progress=progress))


def _is_training_loss(name: str) -> bool:
    return "loss" in name and not is_held_out(name)
