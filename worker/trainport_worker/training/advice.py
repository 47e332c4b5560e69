"""Warnings for a job whose devices or steps could be put to better use."""

from collections.abc import Callable

from trainport.resources import Epoch
from trainport.spec import ResolvedSpec

# Below this, the job is over before its owner could act.
_WORTH_A_WORD_SECONDS = 5


class Advisor:
    """Says each thing at most once."""

    def __init__(self, spec: ResolvedSpec, ranks: int, warn: Callable[[str, str], None]) -> None:
        self._spec = spec
        self._ranks = ranks
        self._warn = warn
        self._seconds = 0.0
        self._has_spoken = False

    def consider_length(self, steps: int) -> None:
        if (warmup := self._spec.schedule.warmup_steps) > steps:
            self._warn(
                "long_warmup",
                f"The job has {steps:,} steps, one for each batch, and warms up for {warmup:,}, so "
                "it never reaches optimizer.lr. Lower schedule.warmup_steps, to "
                f"{steps // 10:,} for example.",
            )

    def consider(self, record: Epoch) -> None:
        self._seconds += record.seconds
        if self._has_spoken or self._seconds < _WORTH_A_WORD_SECONDS:
            return
        batch_size = self._spec.batch_size
        count = -(-batch_size // (self._spec.micro_batch_size or batch_size))
        if count < self._ranks:
            self._say(
                "idle_devices",
                f"A batch is cut into {count} micro-batch{'es' * (count > 1)}, so only {count} of "
                f"{self._ranks} devices do useful work. Use fewer devices, or pause the job and "
                f"resume it with micro_batch_size {max(1, batch_size // self._ranks)}, which "
                "changes what BatchNorm and dropout see.",
            )
        elif record.exchange_share and record.exchange_share > 0.5:
            self._say(
                "exchange_bound",
                "The ranks spend more time exchanging gradients than computing them: see the "
                "epochs' exchange_share. Raise batch_size, or use fewer devices or nodes; "
                "`trainport compare` shows which is fastest.",
            )

    def _say(self, code: str, message: str) -> None:
        self._has_spoken = True
        self._warn(code, message)
