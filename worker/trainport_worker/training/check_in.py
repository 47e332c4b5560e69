"""The ranks' meeting a few times a second, at which they agree on what to do next.

A step itself never waits for the device or for a decision. Rank 0 sets the number of steps to the
next meeting from the pace so far, so all ranks come to it after the same step.
"""

import time
from dataclasses import dataclass

import torch

from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.group import RankGroup
from trainport_worker.runtime.messages import Beat, Control
from trainport_worker.training.gradients import LocalSums

_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class Agreement:
    global_loss: float
    """The sum of all ranks' losses since the last meeting."""
    global_weight: float
    stop: bool
    save: bool
    """Whether to write a checkpoint now."""


class CheckIn:
    def __init__(self, channel: Channel, group: RankGroup, *, follow_threads: bool) -> None:
        self._channel = channel
        self._group = group
        self._follow_threads = follow_threads
        self._stop = False
        self._local = LocalSums()
        self._steps = 0
        self._steps_allowed = 1
        self._met_at = self._beat_at = time.monotonic()

    def count_step(self, local: LocalSums) -> bool:
        """Whether it is time to meet."""
        self._local = self._local.plus(local)
        self._steps += 1
        return self._steps >= self._steps_allowed

    def meet(self, *, can_save: bool) -> Agreement:
        """Every rank must enter. It waits for the device."""
        self._read_control()
        local = [float(part) for part in self._local]
        now = time.monotonic()
        steps_allowed = self._pace(now - self._met_at) if self._group.is_leader else 0
        votes = torch.tensor([*local, self._stop, not can_save, steps_allowed], dtype=torch.float64)
        global_loss, global_weight, stop, vetoes, steps_allowed = self._group.sum_(votes).tolist()
        self._local, self._steps, self._steps_allowed = LocalSums(), 0, int(steps_allowed)
        self._met_at = now
        if self._group.is_leader and now - self._beat_at > _INTERVAL_SECONDS / 2:
            self._beat_at = now
            self._channel.send(Beat())
        return Agreement(global_loss, global_weight, stop=bool(stop), save=not vetoes)

    def _pace(self, seconds: float) -> int:
        if self._steps == 0:
            return self._steps_allowed
        fitting = int(self._steps * _INTERVAL_SECONDS / max(seconds, 1e-6))
        return max(1, min(fitting, 4 * self._steps_allowed))

    def _read_control(self) -> None:
        if line := self._channel.latest_line():
            control = Control.model_validate_json(line)
            self._stop = control.stop
            if self._follow_threads and control.threads != torch.get_num_threads():
                torch.set_num_threads(control.threads)
