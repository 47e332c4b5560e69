"""Watches over an attempt's running ranks until there is a verdict."""

import asyncio
import time
from contextlib import suppress

from trainport.protocol import Assignment, Exited, Logged, Started
from worker.agent.launcher import Group, Process
from worker.agent.outbox import Outbox
from worker.agent.output import capped_text
from worker.agent.uploads import Uploads
from worker.agent.verdict import Verdict, failure
from worker.messages import (
    RANK_MESSAGE,
    Beat,
    CheckpointWritten,
    Control,
    Finished,
    RankMessage,
    encode,
)

STOPPED = Finished(exit=Exited(outcome="stopped"))
_TICK_SECONDS = 0.25
_STOP_GRACE_SECONDS = 10
_ECHO_GRACE_SECONDS = 2
_STACK_DUMP_SECONDS = 0.5


class Ranks:
    def __init__(
        self, assignment: Assignment, group: Group, outbox: Outbox, uploads: Uploads
    ) -> None:
        self._assignment = assignment
        self._group = group
        self._outbox = outbox
        self._uploads = uploads
        self._verdict = Verdict(len(group.processes))
        self._woken = asyncio.Event()
        self._control = Control(threads=0, stop=False)
        self._training = False
        self._timed_out = False
        self._busy = set(range(len(group.processes)))
        self._silent_seconds = 0.0
        self._longest_silence = 0.0

    def steer(self, control: Control) -> None:
        control = Control(threads=control.threads, stop=control.stop or self._timed_out)
        if control != self._control:
            self._control = control
            for process in self._group.processes:
                if not process.orders.is_closing():
                    process.orders.write(encode(control))
            self._woken.set()

    async def supervise(self) -> Finished:
        """Returns once no rank is left and all their output has been read."""
        async with asyncio.TaskGroup() as tasks:
            listeners = []
            for rank, process in enumerate(self._group.processes):
                listeners.append(tasks.create_task(self._listen(rank, process)))
                tasks.create_task(self._copy_output(rank, process))
            tasks.create_task(self._watch_exits(listeners))
            finished = await self._await_verdict()
            await self._group.kill()
        if self._timed_out and finished.exit.outcome == "stopped":
            seconds = self._assignment.spec.timeout_seconds
            message = f"The job has run for its timeout_seconds, {seconds:g}. Resume it to go on."
            timeout = failure("failed", "timeout", message)
            return timeout.model_copy(update={"artifacts": finished.artifacts})
        return finished

    async def _await_verdict(self) -> Finished:
        began = ticked = time.monotonic()
        seconds_left = self._assignment.seconds_left
        while self._verdict.decided is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._woken.wait()
            self._woken.clear()
            now = time.monotonic()
            # Counted in ticks, so that time for which the agent itself was frozen is no stall.
            if self._verdict.echo or not (self._busy or self._outbox.is_full):
                self._silent_seconds += min(now - ticked, 2 * _TICK_SECONDS)
            ticked = now
            if seconds_left is not None and now - began >= seconds_left:
                self._timed_out = True
                self.steer(self._control)
            await self._judge_silence()
        return self._verdict.decided

    async def _judge_silence(self) -> None:
        stall_seconds = self._assignment.spec.stall_seconds
        if self._verdict.echo:
            if self._silent_seconds > _ECHO_GRACE_SECONDS:
                self._verdict.decide(self._verdict.echo)
        elif self._control.stop:
            grace = max(_STOP_GRACE_SECONDS, 2 * self._longest_silence)
            if not self._training or self._silent_seconds > grace:
                self._verdict.decide(STOPPED)
        elif stall_seconds is not None and self._silent_seconds > stall_seconds:
            message = (
                f"No step ended for {stall_seconds:g} s. Every rank's stack is in the log. "
                "If one step can take that long, raise stall_seconds."
            )
            self._verdict.decide(failure("failed", "stalled", message))
            self._group.dump_stacks()
            await asyncio.sleep(_STACK_DUMP_SECONDS)

    async def _listen(self, rank: int, process: Process) -> None:
        with suppress(ConnectionError):
            async for line in process.messages:
                # A rank that is killed may leave half a line.
                if line.endswith(b"\n"):
                    self._hear(rank, RANK_MESSAGE.validate_json(line))
                    await self._outbox.room()

    def _hear(self, rank: int, message: RankMessage) -> None:
        self._longest_silence = max(self._longest_silence, self._silent_seconds)
        self._silent_seconds = 0.0
        match message:
            case Beat(busy=True):
                self._busy.add(rank)
            case Beat():
                self._busy.discard(rank)
                if rank == 0:
                    self._verdict.forget_oom_kills()
            case CheckpointWritten():
                self._uploads.offer(message)
            case Finished():
                self._busy.discard(rank)
                self._verdict.hear(rank, message)
                self._woken.set()
            case _:
                self._training |= isinstance(message, Started)
                self._outbox.put(message)

    async def _copy_output(self, rank: int, process: Process) -> None:
        async for text in capped_text(process.output):
            self._outbox.put(Logged(rank=rank, text=text))

    async def _watch_exits(self, listeners: list[asyncio.Task[None]]) -> None:
        while exited := await self._group.next_exit():
            rank, code = exited
            # Its last words may still be on their way.
            await asyncio.wait([listeners[rank]], timeout=1)
            self._verdict.see_exit(rank, code)
            self._woken.set()
        self._verdict.decide(failure("crashed", "crashed", "The ranks' parent process was killed."))
        self._woken.set()
