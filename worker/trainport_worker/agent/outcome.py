"""Decides from the ranks' last words and exits how an attempt ended, and who was at fault."""

import logging
import signal
from pathlib import Path

from trainport.protocol import Exited
from trainport_worker.agent.replies import Refused
from trainport_worker.runtime.errors import (
    JobFailure,
    count_oom_kills,
    disk_full_message,
    is_disk_full,
)
from trainport_worker.runtime.messages import STOPPED, Finished, failure

log = logging.getLogger(__name__)

ABANDONED = Finished(exit=STOPPED.exit, peer_lost=True)
"""Another node has ended, and it knows why."""


def blame(error: Exception, scratch_dir: Path) -> Exited:
    """What to report of an exception in the agent itself."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, JobFailure):
        return failure("failed", error.code, str(error)).exit
    if isinstance(error, Refused):
        return failure("failed", "training_error", f"The service refused a result: {error}").exit
    if is_disk_full(error):
        return failure("failed", "disk_full", disk_full_message(scratch_dir)).exit
    log.error("Unexpected error", exc_info=error)
    return failure("crashed", "crashed", f"The worker itself failed: {error!r}").exit


class PendingOutcome:
    def __init__(self, ranks: range) -> None:
        self.decided: Finished | None = None
        self.echo: Finished | None = None
        """A rank has lost a peer. This stands only if the peer's own fault never shows."""
        self._ranks = ranks
        self._done: dict[int, Finished] = {}
        self._oom_kills = count_oom_kills()

    @property
    def all_finished(self) -> bool:
        return len(self._done) == len(self._ranks)

    def decide(self, finished: Finished) -> None:
        self.decided = self.decided or finished

    def hear(self, rank: int, finished: Finished) -> None:
        if finished.peer_lost:
            self.echo = self.echo or finished
        elif finished.exit.error:
            self.decide(finished)
        else:
            self._done[rank] = finished
            if self.all_finished:
                self.decide(self._done[self._ranks.start])

    def forget_oom_kills(self) -> None:
        """The ranks are all alive, so whatever the kernel has killed so far was not one of them."""
        self._oom_kills = count_oom_kills()

    def see_exit(self, rank: int, code: int) -> None:
        """A rank waits to be killed after its last word, so to exit at all is a fault."""
        if rank in self._done:
            return
        if code == -signal.SIGKILL and count_oom_kills() > self._oom_kills:
            message = f"The machine ran out of memory, and the kernel killed rank {rank}."
            self.decide(failure("out_of_memory", "out_of_memory", message, rank))
        elif code < 0:
            message = (
                f"Rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}). "
                "Its log may say more."
            )
            self.decide(failure("crashed", "crashed", message, rank))
        else:
            message = f"Rank {rank} exited with code {code} before it had finished. See its log."
            self.decide(failure("failed", "training_error", message, rank))
